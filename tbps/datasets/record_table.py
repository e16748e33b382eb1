"""Records as columns, so that millions of them fit in little memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tbps.datasets.records import SPLITS, Record
from tbps.datasets.strings import PackedStrings

SPLIT_CODES = (*SPLITS, "")
PER_IMAGE = ("identities", "splits", "model_labelled", "has_paraphrases", "caption_counts")


@dataclass(frozen=True, eq=False)
class RecordTable(Sequence[Record]):
    """It reads like a list of records. The arrays, like `paths`, have one entry for each image."""

    paths: PackedStrings
    names: PackedStrings  # of the identities, each once, the shorter first, so that numbers go by value
    identities: np.ndarray  # places in `names`
    splits: np.ndarray  # places in `SPLIT_CODES`
    model_labelled: np.ndarray
    has_paraphrases: np.ndarray
    caption_counts: np.ndarray
    captions: PackedStrings  # the first image's, then the second's, and so on
    paraphrases: PackedStrings | None = None  # parallel to `captions`
    stamp: str = ""  # a digest of the large files that the strings come from
    sorted_order: tuple[np.ndarray, np.ndarray] | None = None  # of the images and of the captions, if it is known

    @classmethod
    def of(cls, records: Sequence[Record]) -> "RecordTable":
        """The table of these records."""
        if isinstance(records, RecordTable):
            return records
        has_paraphrases = np.array([record.paraphrases is not None for record in records], bool)
        paraphrases = (text for record in records for text in record.paraphrases or [""] * len(record.captions))
        return cls(
            PackedStrings(record.path for record in records),
            *number_identities(PackedStrings(record.identity for record in records)),
            splits=np.array([SPLIT_CODES.index(record.split) for record in records], np.int8),
            model_labelled=np.zeros(len(records), bool),
            has_paraphrases=has_paraphrases,
            caption_counts=np.array([len(record.captions) for record in records], np.int32),
            captions=PackedStrings(caption for record in records for caption in record.captions),
            paraphrases=PackedStrings(paraphrases) if has_paraphrases.any() else None,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        return self.take(np.array(rows, int)) if isinstance(rows, range) else next(iter(self.take(np.array([rows]))))

    def __iter__(self) -> Iterator[Record]:
        captions, paraphrases = iter(self.captions), iter(self.paraphrases or ())
        columns = (self.paths, self.names.take(self.identities), self.splits, self.caption_counts, self.has_paraphrases)
        for path, identity, split, count, has_paraphrases in zip(*columns, strict=True):
            own, reworded = list(islice(captions, count)), list(islice(paraphrases, count))
            yield Record(path, identity, SPLIT_CODES[split], own, reworded if has_paraphrases else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __add__(self, other: Sequence[Record]) -> list[Record]:
        return [*self, *other]

    @cached_property
    def _first_captions(self) -> np.ndarray:
        return np.cumsum(self.caption_counts, dtype=np.int32) - self.caption_counts

    def take(self, rows: np.ndarray, pairs: np.ndarray | None = None) -> Self:
        """These images, with their captions. `pairs` gives those captions in another order."""
        if pairs is None:
            counts = self.caption_counts[rows]
            shifts = self._first_captions[rows] - (np.cumsum(counts, dtype=np.int32) - counts)
            pairs = np.repeat(shifts, counts) + np.arange(counts.sum(), dtype=np.int32)
        return replace(
            self,
            paths=self.paths.take(rows),
            captions=self.captions.take(pairs),
            paraphrases=self.paraphrases.take(pairs) if self.paraphrases else None,
            sorted_order=None,
            **{name: getattr(self, name)[rows] for name in PER_IMAGE},
        )

    def where(self, chosen: np.ndarray) -> Self:
        """The images for which `chosen` is true."""
        return self if chosen.all() else self.take(np.flatnonzero(chosen))

    def is_in(self, *splits: str) -> np.ndarray:
        """For each image, whether it is in one of these splits. "" stands for none."""
        return np.array([split in splits for split in SPLIT_CODES])[self.splits]

    def has_identity(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each of `names`, whether it has an image among the `chosen` ones."""
        found = np.zeros(len(self.names), bool)
        found[self.identities[chosen]] = True
        return found

    def sorted(self) -> Self:
        """By path, and each image's captions by their text."""
        if self.sorted_order:
            return self.take(*self.sorted_order)
        ranks, _ = self.paths.ranks()
        texts = [self.captions, *([self.paraphrases] if self.paraphrases else [])]
        return self.take(np.argsort(ranks, kind="stable"), order_pairs(np.repeat(ranks, self.caption_counts), *texts))

    def joined(self, other: "RecordTable", folder: str, mark: str) -> "RecordTable":
        """These records, and then the other's. Their paths start from `folder`, and their identities with `mark`."""
        paths = other.paths.prefixed(f"{folder}/")
        paths = pc.if_else(pc.match_substring_regex(other.paths.array(), "^(/|[A-Za-z]:/)"), other.paths.array(), paths)
        people = [self.names.take(self.identities).array(), other.names.take(other.identities).prefixed(mark)]
        paraphrases = None
        if self.paraphrases or other.paraphrases:
            both = [one.paraphrases or PackedStrings([""] * len(one.captions)) for one in (self, other)]
            paraphrases = _chained([one.array() for one in both])
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)])
            for name in PER_IMAGE
            if name != "identities"
        }
        return RecordTable(
            _chained([self.paths.array(), paths]),
            *number_identities(_chained(people)),
            captions=_chained([self.captions.array(), other.captions.array()]),
            paraphrases=paraphrases,
            **arrays,
        )


def _chained(arrays: list[pa.Array]) -> PackedStrings:
    return PackedStrings(pa.concat_arrays(arrays))


def number_identities(
    texts: PackedStrings, ranked: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[PackedStrings, np.ndarray]:
    """The distinct texts in the order of `names`, and each text's place among them. `ranked` is `texts.ranks()`."""
    ranks, first = ranked or texts.ranks()
    by_length = np.argsort(pc.utf8_length(texts.array().view(pa.large_string())).to_numpy()[first], kind="stable")
    return texts.take(first[by_length]), inverse(by_length)[ranks]


def inverse(order: np.ndarray) -> np.ndarray:
    """For each number, its place in this permutation."""
    places = np.empty(len(order), np.int32)
    places[order] = np.arange(len(order), dtype=np.int32)
    return places


def order_pairs(images: np.ndarray, *texts: PackedStrings) -> np.ndarray:
    """The order of the pairs by their image's number, and then by their texts."""
    keys = pa.record_batch({str(key): values for key, values in enumerate([images, *(one.array() for one in texts)])})
    return pc.sort_indices(keys, [(name, "ascending") for name in keys.schema.names]).to_numpy().astype(np.int32)
