"""A data set's records, one for each image. They are held as columns, so that millions fit in little memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets import SPLITS

SPLIT_CODES = (*SPLITS, "")  # a split is stored as its place in this tuple
STRINGS_AT_ONCE = 2**15  # that are Python objects at a time
BYTES = pa.large_binary()  # holds all text, since half an emoji or a file name in another encoding is not valid UTF-8
STRINGS = ("paths", "names", "captions", "paraphrases", "fields")  # of a table's columns
FACTS = ("splits", "model_labelled", "has_paraphrases", "caption_counts")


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


def text_lengths(strings: pa.Array) -> np.ndarray:
    """Counts the characters of each string of such an array. A null has none."""
    return pc.utf8_length(strings.view(pa.large_string())).fill_null(0).to_numpy()


def inverse(order: np.ndarray) -> np.ndarray:
    """Inverts a permutation: gives each number's place in it."""
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


class PackedStrings(Sequence[str]):
    """A list of strings in Arrow's buffers, which may be mapped from a file.

    Reading the items of a Python list writes their reference counts, so each loader worker would copy them all.
    """

    def __init__(self, strings: Iterable[str] | pa.Array, rows: np.ndarray | None = None) -> None:
        """Holds the strings, or with `rows` just those of them, in that order."""
        self.strings: pa.Array = strings if isinstance(strings, pa.Array) else to_bytes(strings)
        self.rows = rows

    def __len__(self) -> int:
        return len(self.strings if self.rows is None else self.rows)

    def __getitem__(self, index: int | np.integer) -> str:  # type: ignore[override]  # `take` is for several
        row = index if self.rows is None else self.rows[index]
        return self.strings[int(row)].as_py().decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return (text.decode(errors="surrogatepass") for part in self.parts() for text in part.to_pylist())

    def parts(self) -> Iterator[pa.Array]:
        """Yields the strings as `BYTES`, some thousands at a time."""
        for start in range(0, len(self), STRINGS_AT_ONCE):
            yield self.take(np.arange(start, min(start + STRINGS_AT_ONCE, len(self)))).array()

    def take(self, rows: np.ndarray) -> Self:
        """Picks some of the strings. Nothing is copied but their numbers."""
        return type(self)(self.strings, rows.astype(np.int32) if self.rows is None else self.rows[rows])

    def array(self) -> pa.Array:
        """Gives all of the strings as `BYTES`, in their order."""
        return self.strings if self.rows is None else self.strings.take(self.rows)

    def prefixed(self, prefix: str) -> Self:
        """Puts `prefix` before each of the strings."""
        start, separator = to_bytes([prefix, ""])
        return type(self)(pc.binary_join_element_wise(start, self.array(), separator))

    def under(self, folder: str) -> Self:
        """Makes the strings that are relative paths start from `folder`."""
        is_absolute = pc.match_substring_regex(self.array(), "^(/|[A-Za-z]:/)")
        return type(self)(pc.if_else(is_absolute, self.array(), self.prefixed(f"{folder}/").array()))

    def ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """Gives each string's place among the distinct ones in sorted order, and the first row of each of those."""
        # Hashing first would be quicker where strings repeat, but takes five times the memory where they do not.
        ranks = pc.rank(self.array(), tiebreaker="dense").to_numpy().astype(np.int32) - 1
        first_rows = np.full(ranks.max(initial=-1) + 1, len(ranks), np.int32)
        np.minimum.at(first_rows, ranks, np.arange(len(ranks), dtype=np.int32))
        return ranks, first_rows


@dataclass(frozen=True, eq=False)
class RecordTable:
    """Records as columns. Iterating gives each `Record`. The arrays, like `paths`, have an entry for each image."""

    paths: PackedStrings
    names: PackedStrings  # of the identities, each once, the shorter first, so that numbers go by value
    identities: np.ndarray  # places in `names`
    splits: np.ndarray  # places in `SPLIT_CODES`
    model_labelled: np.ndarray
    has_paraphrases: np.ndarray
    caption_counts: np.ndarray
    captions: PackedStrings  # the first image's, then the second's, and so on
    paraphrases: PackedStrings  # has the same `rows` as `captions`; "" where there is none
    fields: PackedStrings  # likewise; the JSON of two dicts, with the `--fields` of the whole row and of this caption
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
            fields=PackedStrings("" for record in records for _ in record.captions),
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[Record]:
        captions = iter(self.captions)
        paraphrases = iter(self.paraphrases if self.has_paraphrases.any() else ())
        columns = (self.paths, self.names.take(self.identities), self.splits, self.caption_counts, self.has_paraphrases)
        for path, identity, split, count, has_paraphrases in zip(*columns, strict=True):
            own = list(islice(captions, count))
            reworded = list(islice(paraphrases, count))
            yield Record(path, identity, SPLIT_CODES[split], own, reworded if has_paraphrases else None)

    def take(self, rows: np.ndarray, pairs: np.ndarray | None = None) -> Self:
        """Picks these images, with their captions. `pairs` gives those captions in another order."""
        counts = self.caption_counts[rows]
        if pairs is None:
            shifts = np.cumsum(self.caption_counts, dtype=np.int32)[rows] - np.cumsum(counts, dtype=np.int32)
            pairs = np.repeat(shifts, counts) + np.arange(counts.sum(), dtype=np.int32)
        captions = self.captions.take(pairs)
        facts = {name: getattr(self, name)[rows] for name in ("identities", *FACTS)}
        facts |= {name: PackedStrings(getattr(self, name).strings, captions.rows) for name in ("paraphrases", "fields")}
        return replace(self, paths=self.paths.take(rows), captions=captions, sorted_order=None, **facts)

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
        return self.take(np.argsort(ranks, kind="stable"), self.order_pairs(ranks))

    def order_pairs(self, ranks: np.ndarray) -> np.ndarray:
        """Gives the order of the pairs by these ranks of the records, and then by their texts."""
        pa.default_memory_pool().release_unused()  # this sort is the peak of memory, since it reads all the texts
        keys = {"rank": np.repeat(ranks, self.caption_counts), "caption": self.captions.array()}
        if self.has_paraphrases.any():
            keys["paraphrase"] = self.paraphrases.array()
        return pc.sort_indices(pa.record_batch(keys), [(key, "ascending") for key in keys]).to_numpy().astype(np.int32)

    def joined(self, other: "RecordTable", folder: str, mark: str) -> "RecordTable":
        """Appends the other's records, with their paths starting from `folder`, and `mark` before their identities."""
        both = concatenate([self, replace(other, paths=other.paths.under(folder), names=other.names.prefixed(mark))])
        names, identities = number_identities(both.names)
        return replace(both, names=names, identities=identities)


def number_identities(
    texts: PackedStrings, ranked: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[PackedStrings, np.ndarray]:
    """Gives a table's `names`, and each text's place among them. `ranked` is `texts.ranks()`, if that is known."""
    ranks, first_rows = ranked or texts.ranks()
    by_length = np.argsort(text_lengths(texts.array())[first_rows], kind="stable")
    return texts.take(first_rows[by_length]), inverse(by_length)[ranks]


def concatenate(tables: Iterable[RecordTable], folder: Path | None = None) -> RecordTable:
    """Chains tables. Each record gets its own entry in `names`. With a `folder`, the strings go into files there."""
    parts = defaultdict(list)
    for table in chain([RecordTable.of([])], tables):
        table = replace(table, names=table.names.take(table.identities))
        for name in FACTS:
            parts[name].append(getattr(table, name))
        for name in STRINGS:
            if folder:
                _append_strings(folder / name, getattr(table, name).array())
            else:
                parts[name].append(getattr(table, name).array())
    columns: dict[str, Any] = {name: np.concatenate(parts[name]) for name in FACTS}
    for name in STRINGS:
        columns[name] = PackedStrings(mapped_strings(folder / name) if folder else pa.concat_arrays(parts[name]))
    return RecordTable(**columns, identities=np.arange(len(columns["paths"]), dtype=np.int32))


def _append_strings(path: Path, strings: pa.Array) -> None:
    """Extends an array on disk: one file has its bytes, and one its offsets.

    Arrow's own files grow only by chunks, which are slow to sort and to pick from.
    """
    _, offsets, content = strings.buffers()
    ends = np.frombuffer(offsets, np.int64)[strings.offset :][: len(strings) + 1]
    with path.with_suffix(".bytes").open("ab") as texts, path.with_suffix(".offsets").open("ab") as places:
        places.write((ends - ends[0] + texts.tell())[1 if places.tell() else 0 :].tobytes())
        texts.write(content[ends[0] : ends[-1]])


def mapped_strings(path: Path) -> pa.Array:
    """Maps such an array into memory. It is read from the disk as it is used, and processes share it."""
    offsets, content = (pa.memory_map(f"{path}.{part}").read_buffer() for part in ("offsets", "bytes"))
    return pa.Array.from_buffers(BYTES, offsets.size // 8 - 1, [None, offsets, content or pa.py_buffer(b"")])
