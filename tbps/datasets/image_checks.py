"""Reads each image of a run once, to check it and to take its digest, and remembers what it found."""

import logging
import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tbps.datasets.digests import UNREADABLE, ImageTable, digest, look_up
from tbps.datasets.images import has_sound_header
from tbps.datasets.strings import PackedStrings
from tbps.errors import UserError
from tbps.utils.cache import cache_entry
from tbps.utils.directory import atomic_file
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Past this number, files that were sound are not looked at again, and a JPEG or PNG is judged by its first bytes.
MANY_IMAGES = 500_000
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
FILES_AT_ONCE = 2048
PATH, SIZE, CHANGED, CONTENT = range(4)  # the rows of what is remembered


def check_images(
    root: Path, paths: PackedStrings, names: np.ndarray, known: ImageTable | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each file's size, and its digest or `UNREADABLE`. `names` are the digests of the paths.

    A file is not read if it is unchanged since an earlier check, or if `known` has it with the same size.
    """
    is_many, found = len(paths) > MANY_IMAGES, np.zeros((4, len(paths)), np.int64)
    found[PATH] = names
    if not is_many:
        found[[SIZE, CHANGED]] = np.array([_status(root / path) for path in paths]).reshape(-1, 2).T
    if known:
        _fill(found, {PATH: known.path, SIZE: known.size, CONTENT: known.content}, compare=not is_many)
    if (found[CONTENT] == UNREADABLE).any():
        with cache_entry("images", (FORMAT_VERSION, str(root.resolve()))) as file:
            _read_the_rest(found, root, paths, file, is_many)
    return found[SIZE].copy(), found[CONTENT].copy()


def _status(path: Path) -> tuple[int, int]:
    try:
        return _size_and_change(path.stat())
    except OSError:
        return -1, 0


def _size_and_change(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


def _fill(found: np.ndarray, earlier: dict[int, np.ndarray], compare: bool) -> None:
    """Takes over what is known from `earlier`. With `compare`, only where the rest of that is still true."""
    if np.array_equal(earlier[PATH], found[PATH]):
        rows, applies = np.s_[:], np.ones(found.shape[1], bool)
    else:
        rows, applies = look_up(earlier[PATH], found[PATH])  # type: ignore[assignment]
    applies &= found[CONTENT] == UNREADABLE
    for fact in earlier.keys() & {SIZE, CHANGED} if compare else ():
        applies &= earlier[fact][rows] == found[fact]
    for fact, values in earlier.items():
        np.copyto(found[fact], values[rows], where=applies)


def _read_the_rest(found: np.ndarray, root: Path, paths: PackedStrings, file: Path, is_many: bool) -> None:
    earlier = np.zeros((4, 0), np.int64)
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):  # without that file, everything is read
        earlier = np.load(file, "r")
        _fill(found, dict(enumerate(earlier)), compare=not is_many)
    if not len(unread := np.flatnonzero(found[CONTENT] == UNREADABLE)):
        return
    if len(unread) > FILES_AT_ONCE:
        log.info("Checking %s images. This is done once", f"{len(unread):,}")
    parts = [unread[start : start + FILES_AT_ONCE] for start in range(0, len(unread), FILES_AT_ONCE)]
    try:
        for rows, facts in zip(parts, _examined(root, paths, parts, is_many), strict=True):
            found[SIZE:, rows] = facts
    finally:  # also after Ctrl-C
        if (found[CONTENT, unread] != UNREADABLE).any():
            others = earlier[:, ~look_up(found[PATH], earlier[PATH])[1]] if earlier.size else earlier
            with suppress(UserError), atomic_file(file) as output:  # a full cache must not stop the run
                np.save(output, np.hstack([found, others]) if others.size else found)


def _examined(root: Path, paths: PackedStrings, parts: list[np.ndarray], is_many: bool) -> Iterator[np.ndarray]:
    """Threads hide a network disk's delay. Only for very many files are processes worth starting."""
    from joblib import Parallel, delayed

    in_processes = sum(map(len, parts)) > MANY_IMAGES
    pool = Parallel(-1 if in_processes else 8, "loky" if in_processes else "threading", return_as="generator")
    results = pool(delayed(_examine)(str(root), list(paths.take(rows)), is_many) for rows in parts)
    return iter(progress(results, "Checking images", total=len(parts)))


def _examine(root: str, paths: list[str], trust_signatures: bool) -> np.ndarray:
    """[3, files]: each one's size, time of change, and digest."""
    facts = []
    for path in paths:
        try:
            with open(os.path.join(root, path), "rb", buffering=0) as file:  # noqa: PTH118, PTH123 (twice as fast)
                status, content = os.fstat(file.fileno()), file.read()
        except OSError:
            facts.append((-1, 0, UNREADABLE))
            continue
        is_sound = (trust_signatures and content.startswith(SIGNATURES)) or has_sound_header(path, content)
        facts.append((*_size_and_change(status), digest(content) if is_sound else UNREADABLE))
    return np.array(facts, np.int64).T
