"""The features of a folder index: a flat file of little-endian fp32 for each, with one row for each sighting."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tbps.inference.protocol import Arrays
from tbps.utils.errors import UserError

GATHERED_AT_ONCE = 256  # so that the copy stays in the cache


@dataclass(frozen=True)
class VectorFiles:
    """The files of one model."""

    paths: dict[str, Path]
    shapes: dict[str, Sequence[int]]  # of one row

    def _row_bytes(self, name: str) -> int:
        return 4 * math.prod(self.shapes[name])

    def _rows_in(self, name: str) -> int:
        return self.paths[name].stat().st_size // self._row_bytes(name) if self.paths[name].is_file() else 0

    def whole_rows(self) -> int:
        """How many rows all the files have."""
        return min(map(self._rows_in, self.paths))

    def start_afresh(self) -> None:
        """Makes new, empty files. A server may still have the ones of a deleted index mapped."""
        for path in self.paths.values():
            path.unlink(missing_ok=True)
            path.touch()

    def write(self, rows: Sequence[int], features: Arrays) -> None:
        """Returns once they are on the disk."""
        for name in self.paths.keys() & features.keys():  # a model's `unstored` ones have no file
            self._write(name, rows, np.asarray(features[name]).astype("<f4"))

    def _write(self, name: str, rows: Sequence[int], values: Iterable[np.ndarray]) -> None:
        self.paths[name].touch()
        with self.paths[name].open("r+b") as file:
            for row, one in zip(rows, values, strict=True):
                file.seek(row * one.nbytes)
                file.write(one.tobytes())
            file.flush()
            os.fsync(file.fileno())

    def write_zeros(self, rows: Sequence[int]) -> None:
        """Overwrites these rows."""
        for name in self.paths if rows else ():
            self._write(name, rows, [np.zeros(self._row_bytes(name), np.uint8)] * len(rows))

    def keep_only(self, rows: int, vacant: Sequence[int]) -> None:
        """Overwrites the vacant rows with zeros, and cuts off any rows past the first so many."""
        for name, path in self.paths.items():
            size, present = self._row_bytes(name), self._rows_in(name)
            if inside := [row for row in vacant if row < present]:  # a truncated file must not look whole
                self._write(name, inside, [np.zeros(size, np.uint8)] * len(inside))
            if path.is_file() and path.stat().st_size > rows * size:
                os.truncate(path, rows * size)

    def mapped(self, rows: int) -> Arrays:
        """The first rows, memory-mapped."""
        for name, path in self.paths.items():
            if self._rows_in(name) < rows:
                raise UserError(f"{path} is missing or truncated. Run `tbps index` again to repair it.")
        return {
            name: np.asarray(np.memmap(self.paths[name], "<f4", "r", shape=(rows, *shape)))
            if rows
            else np.empty((0, *shape), np.float32)
            for name, shape in self.shapes.items()
        }


def best_rows(vectors: np.ndarray, query: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` of these rows that have the highest dot products with `query`, best first, and those products."""
    if 5 * len(rows) < len(vectors):  # copying a few rows is faster than reading all
        parts = np.split(rows := np.sort(rows), range(GATHERED_AT_ONCE, len(rows), GATHERED_AT_ONCE))
        scores = np.concatenate([vectors[part] @ query for part in parts])
    else:
        scores = (vectors @ query)[rows]
    if not np.isfinite(scores).all():
        raise UserError("Some scores are not finite, so the model or the index is damaged. Make the index again.")
    best = np.argpartition(scores, -count)[-count:] if count < len(rows) else np.arange(len(rows))
    best = best[np.lexsort((rows[best], -scores[best]))]
    return rows[best], scores[best]
