"""Many strings in one Arrow array, in memory or mapped from a file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

AT_ONCE = 2**15  # strings that are Python objects at a time


def to_array(strings: Iterable[str]) -> pa.Array:
    """As bytes, since half an emoji, or a file name in another encoding, is not valid UTF-8."""
    return pa.array([string.encode(errors="surrogatepass") for string in strings], pa.large_binary())


class PackedStrings(Sequence[str]):
    """Strings in one buffer. Reading a list's items writes their reference counts, so each worker would copy them."""

    def __init__(self, strings: Iterable[str] | pa.Array, rows: np.ndarray | None = None) -> None:
        """With `rows`, it holds just those of the strings, in that order."""
        self._array, self._rows = strings if isinstance(strings, pa.Array) else to_array(strings), rows

    def __len__(self) -> int:
        return len(self._array if self._rows is None else self._rows)

    def __getitem__(self, index: Any) -> Any:
        row = range(len(self))[index] if self._rows is None else int(self._rows[index])
        return self._array[row].as_py().decode(errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        for part in self.parts():
            yield from [text.decode(errors="surrogatepass") for text in part.to_pylist()]

    def parts(self) -> Iterator[pa.Array]:
        """The strings, some thousands at a time."""
        for start in range(0, len(self), AT_ONCE):
            span = slice(start, start + AT_ONCE)
            yield self._array[span] if self._rows is None else self._array.take(self._rows[span])

    @property
    def rows(self) -> np.ndarray:
        """Where each string lies in the buffer."""
        return np.arange(len(self), dtype=np.int32) if self._rows is None else self._rows

    def take(self, rows: np.ndarray) -> Self:
        """Some of the strings. Nothing is copied but their numbers."""
        return type(self)(self._array, rows.astype(np.int32) if self._rows is None else self._rows[rows])

    def array(self) -> pa.Array:
        """All of the strings, in their order."""
        return self._array if self._rows is None else self._array.take(self._rows)

    def prefixed(self, prefix: str) -> pa.Array:
        """Each string with this before it."""
        start, nothing = to_array([prefix, ""])
        return pc.binary_join_element_wise(start, self.array(), nothing)

    def ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """Each string's place among the distinct ones in sorted order, and for each of those its first row."""
        ranks = pc.rank(self.array(), tiebreaker="dense").to_numpy().astype(np.int32) - 1
        first = np.full(ranks.max(initial=-1) + 1, len(ranks), np.int32)
        np.minimum.at(first, ranks, np.arange(len(ranks), dtype=np.int32))
        return ranks, first


class StringList:
    """Strings that are gathered in memory."""

    def __init__(self) -> None:
        self._parts = [to_array([])]

    def append(self, strings: pa.Array) -> None:
        """Adds these strings at the end."""
        self._parts.append(strings)

    def packed(self) -> PackedStrings:
        """All the strings."""
        self._parts = [pa.concat_arrays(self._parts)] if len(self._parts) > 1 else self._parts
        return PackedStrings(self._parts[0])


class StringFile:
    """Strings on disk, in Arrow's layout: one file with their bytes, and one with where each of them ends."""

    def __init__(self, path: Path) -> None:
        self._bytes, self._offsets = path.with_suffix(".bytes"), path.with_suffix(".offsets")

    def append(self, strings: pa.Array) -> None:
        """Adds these strings at the end."""
        if not len(strings):
            return
        _, offsets, content = (strings := strings.cast(pa.large_binary())).buffers()
        ends = np.frombuffer(offsets, np.int64)[strings.offset : strings.offset + len(strings) + 1]
        with self._bytes.open("ab") as texts, self._offsets.open("ab") as places:
            places.write((ends - ends[0] + texts.tell())[1 if places.tell() else 0 :].tobytes())
            texts.write(content[ends[0] : ends[-1]] if content else b"")

    def packed(self) -> PackedStrings:
        """All the strings. They are read from the disk as they are used, and processes share them."""
        offsets, content = (pa.memory_map(str(path)).read_buffer() for path in (self._offsets, self._bytes))
        buffers = [None, offsets, content if content.size else pa.py_buffer(b"")]  # an empty file cannot be mapped
        return PackedStrings(pa.Array.from_buffers(pa.large_binary(), offsets.size // 8 - 1, buffers))
