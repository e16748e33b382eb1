"""A data set's records, one for each image. They are held as columns, so that millions fit in little memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets import SPLITS

SPLIT_CODES = (*SPLITS, "")  # a split is stored as its place in this tuple
STRINGS_AT_ONCE = 2**15  # that are Python objects at a time
BYTES = pa.large_binary()  # holds all text, since half an emoji or a file name in another encoding is not valid UTF-8


class Record(NamedTuple):
    """One image, with all of its captions."""

    path: str
    identity: str  # "" in a row without one
    split: str  # "" where the file has no splits
    captions: list[str]
    paraphrases: list[str] | None = None  # back-translations, parallel to `captions`


def to_bytes(strings: Iterable[str]) -> pa.Array:
    """Packs strings into an Arrow array of `BYTES`."""
    return pa.array([string.encode(errors="surrogatepass") for string in strings], BYTES)


def from_bytes(text: bytes) -> str:
    """Unpacks one string of such an array."""
    return text.decode(errors="surrogatepass")


def as_utf8(strings: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Relabels `BYTES` as text, for the Arrow functions that take nothing else."""
    return pc.cast(strings, options=pc.CastOptions(pa.large_string(), allow_invalid_utf8=True))


def prefixed(prefix: str, strings: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Puts `prefix` before each of the strings."""
    start, separator = to_bytes([prefix, ""])
    return pc.binary_join_element_wise(start, strings, separator)


def under_folder(folder: str, paths: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Makes the relative paths start from `folder`."""
    is_absolute = pc.match_substring_regex(paths, "^(/|[A-Za-z]:/)")
    return pc.if_else(is_absolute, paths, prefixed(f"{folder}/", paths))


def inverse(order: np.ndarray) -> np.ndarray:
    """Inverts a permutation: gives each number's place in it."""
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


class PackedStrings(Sequence[str]):
    """A list of strings in Arrow's buffers, which may be mapped from a file.

    Reading the items of a Python list writes their reference counts, so each loader worker would copy them all.
    """

    def __init__(self, strings: Iterable[str] | pa.Array | pa.ChunkedArray, rows: np.ndarray | None = None) -> None:
        """Holds the strings, or with `rows` just those of them, in that order."""
        if not isinstance(strings, pa.ChunkedArray):
            strings = pa.chunked_array([strings if isinstance(strings, pa.Array) else to_bytes(strings)])
        self._strings: pa.ChunkedArray = strings
        self.rows = rows

    def __len__(self) -> int:
        return len(self._strings if self.rows is None else self.rows)

    def __getitem__(self, index: int | np.integer) -> str:  # type: ignore[override]  # `take` is for several
        row = index if self.rows is None else self.rows[index]
        return from_bytes(self._strings[int(row)].as_py())

    def __iter__(self) -> Iterator[str]:
        for part in self.parts():
            yield from map(from_bytes, part.to_pylist())

    def parts(self) -> Iterator[pa.ChunkedArray]:
        """Yields the strings as `BYTES`, some thousands at a time."""
        for start in range(0, len(self), STRINGS_AT_ONCE):
            yield self.take(np.arange(start, min(start + STRINGS_AT_ONCE, len(self)))).array()

    def take(self, rows: np.ndarray) -> Self:
        """Picks some of the strings. Nothing is copied but their numbers."""
        return type(self)(self._strings, rows.astype(np.int32) if self.rows is None else self.rows[rows])

    def array(self) -> pa.ChunkedArray:
        """Gives all of the strings as `BYTES`, in their order."""
        if self.rows is None:
            return self._strings
        if self._strings.num_chunks == 1:
            return self._strings.take(self.rows)
        # Arrow's own `take` would first copy all the chunks into one, however few strings are wanted.
        order = np.argsort(self.rows)
        wanted = self.rows[order]
        starts = np.cumsum([0, *map(len, self._strings.chunks[:-1])])
        by_chunk = zip(self._strings.chunks, starts, np.split(wanted, wanted.searchsorted(starts[1:])), strict=True)
        found = pa.concat_arrays([chunk.take(rows - start) for chunk, start, rows in by_chunk])
        return pa.chunked_array([found.take(inverse(order))])

    def ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """Gives each string's place among the distinct ones in sorted order, and the first row of each of those."""
        # Hashing first would be quicker where strings repeat, but takes five times the memory where they do not.
        ranks = pc.rank(self.array().combine_chunks(), tiebreaker="dense").to_numpy().astype(np.int32) - 1
        first_rows = np.full(ranks.max(initial=-1) + 1, len(ranks), np.int32)
        np.minimum.at(first_rows, ranks, np.arange(len(ranks), dtype=np.int32))
        return ranks, first_rows


@dataclass(frozen=True, eq=False)
class RecordTable(Sequence[Record]):
    """Records as columns, which can be read like a list. The arrays, like `paths`, have an entry for each image."""

    paths: PackedStrings
    names: PackedStrings  # of the identities, each once, the shorter first, so that numbers go by value
    identities: np.ndarray  # places in `names`
    splits: np.ndarray  # places in `SPLIT_CODES`
    model_labelled: np.ndarray
    has_paraphrases: np.ndarray
    caption_counts: np.ndarray
    captions: PackedStrings  # the first image's, then the second's, and so on
    paraphrases: PackedStrings  # parallel to `captions`; "" where there is none
    stamp: str = ""  # a digest of the large files that the strings come from
    sorted_order: tuple[np.ndarray, np.ndarray] | None = None  # of the images and of the captions, if it is known

    @classmethod
    def of(cls, records: Sequence[Record]) -> Self:
        """Makes the table of these records."""
        return cls(
            PackedStrings(record.path for record in records),
            *number_identities(PackedStrings(record.identity for record in records)),
            splits=np.array([SPLIT_CODES.index(record.split) for record in records], np.int8),
            model_labelled=np.zeros(len(records), bool),
            has_paraphrases=np.array([record.paraphrases is not None for record in records], bool),
            caption_counts=np.array([len(record.captions) for record in records], np.int32),
            captions=PackedStrings(caption for record in records for caption in record.captions),
            paraphrases=PackedStrings(text for one in records for text in one.paraphrases or [""] * len(one.captions)),
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int | slice) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return self.take(np.array(rows, int))
        return next(iter(self.take(np.array([rows]))))

    def __iter__(self) -> Iterator[Record]:
        captions = iter(self.captions)
        paraphrases = iter(self.paraphrases if self.has_paraphrases.any() else ())
        columns = (self.paths, self.names.take(self.identities), self.splits, self.caption_counts, self.has_paraphrases)
        for path, identity, split, count, has_paraphrases in zip(*columns, strict=True):
            own = list(islice(captions, count))
            reworded = list(islice(paraphrases, count))
            yield Record(path, identity, SPLIT_CODES[split], own, reworded if has_paraphrases else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def take(self, rows: np.ndarray, pairs: np.ndarray | None = None) -> Self:
        """Picks these images, with their captions. `pairs` gives those captions in another order."""
        counts = self.caption_counts[rows]
        if pairs is None:
            shifts = np.cumsum(self.caption_counts, dtype=np.int32)[rows] - np.cumsum(counts, dtype=np.int32)
            pairs = np.repeat(shifts, counts) + np.arange(counts.sum(), dtype=np.int32)
        return replace(
            self,
            paths=self.paths.take(rows),
            identities=self.identities[rows],
            splits=self.splits[rows],
            model_labelled=self.model_labelled[rows],
            has_paraphrases=self.has_paraphrases[rows],
            caption_counts=counts,
            captions=self.captions.take(pairs),
            paraphrases=self.paraphrases.take(pairs),
            sorted_order=None,
        )

    def where(self, chosen: np.ndarray) -> Self:
        """Picks the images for which `chosen` is true."""
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def is_in(self, *splits: str) -> np.ndarray:
        """Says for each image whether it is in one of these splits. "" stands for none."""
        return np.array([split in splits for split in SPLIT_CODES])[self.splits]

    def has_identity(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Says for each of `names` whether it has an image among the `chosen` ones."""
        found = np.zeros(len(self.names), bool)
        found[self.identities[chosen]] = True
        return found

    def sorted(self) -> Self:
        """Sorts the images by path, and each image's captions by their text."""
        if self.sorted_order:
            return self.take(*self.sorted_order)
        ranks, _ = self.paths.ranks()
        texts = [self.captions, self.paraphrases] if self.has_paraphrases.any() else [self.captions]
        return self.take(np.argsort(ranks, kind="stable"), order_pairs(np.repeat(ranks, self.caption_counts), *texts))

    def joined(self, other: "RecordTable", folder: str, mark: str) -> "RecordTable":
        """Appends the other's records, with their paths starting from `folder`, and `mark` before their identities."""
        people = self.names.take(self.identities).array()
        other_people = prefixed(mark, other.names.take(other.identities).array())
        return RecordTable(
            _chained(self.paths.array(), under_folder(folder, other.paths.array())),
            *number_identities(_chained(people, other_people)),
            splits=np.append(self.splits, other.splits),
            model_labelled=np.append(self.model_labelled, other.model_labelled),
            has_paraphrases=np.append(self.has_paraphrases, other.has_paraphrases),
            caption_counts=np.append(self.caption_counts, other.caption_counts),
            captions=_chained(self.captions.array(), other.captions.array()),
            paraphrases=_chained(self.paraphrases.array(), other.paraphrases.array()),
        )


def _chained(first: pa.ChunkedArray, second: pa.ChunkedArray) -> PackedStrings:
    return PackedStrings(pa.concat_arrays(first.chunks + second.chunks))


def number_identities(
    texts: PackedStrings, ranked: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[PackedStrings, np.ndarray]:
    """Gives a table's `names`, and each text's place among them. `ranked` is `texts.ranks()`, if that is known."""
    ranks, first_rows = ranked or texts.ranks()
    lengths = pc.utf8_length(as_utf8(texts.array())).to_numpy()[first_rows]
    by_length = np.argsort(lengths, kind="stable")
    return texts.take(first_rows[by_length]), inverse(by_length)[ranks]


def order_pairs(images: np.ndarray, *texts: PackedStrings) -> np.ndarray:
    """Gives the order of the pairs by their image's number, and then by their texts."""
    pa.default_memory_pool().release_unused()  # this sort is the peak of memory, since it reads all the texts
    keys = pa.table({"image": images} | {str(number): one.array() for number, one in enumerate(texts)})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).to_numpy().astype(np.int32)
