"""Reads each image of a run once, to check it and to take its digest, and remembers what it found."""

import logging
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from tbps.datasets.digests import UNREADABLE, ImageTable, digest, look_up
from tbps.datasets.images import LOOK_BYTES, has_sound_header, load_image, look_of, mirrored_look_of
from tbps.datasets.strings import PackedStrings
from tbps.utils.cache import cache_entry
from tbps.utils.directory import atomic_file
from tbps.utils.errors import UnreadableImage, UserError
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT_VERSION = 1
# Past this number, a JPEG or PNG is judged by its first bytes, and none is decoded for its look.
MANY_IMAGES = 500_000
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
FILES_AT_ONCE = 2048
PATH, SIZE, CHANGED, CONTENT = range(4)  # the rows of what is remembered


def check_images(
    root: Path, paths: PackedStrings, names: np.ndarray, known: ImageTable | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each file's size, and its digest or `UNREADABLE`. `names` are the digests of the paths.

    A file is not read if it is unchanged since an earlier check. Where none is remembered, as on another machine, it
    is not read if `known` has it with the same size.
    """
    found = np.zeros((4, len(paths)), np.int64)
    found[PATH] = names
    with cache_entry("images", (FORMAT_VERSION, str(root.resolve())), [root]) as file:
        earlier = np.zeros((4, 0), np.int64)
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):  # without that file, everything is read
            earlier = np.load(file, "r")
        if earlier.size or known:
            found[SIZE:CONTENT] = np.hstack(
                [*_in_parts(_statuses, root, paths, np.arange(len(paths)), "Listing images")]
            )
        is_remembered = _fill(found, dict(enumerate(earlier))) if earlier.size else np.zeros(len(paths), bool)
        if known:
            _fill(found, {PATH: known.path, SIZE: known.size, CONTENT: known.content}, ~is_remembered)
        _read_the_rest(found, root, paths, earlier, file)
    return found[SIZE].copy(), found[CONTENT].copy()


def _statuses(root: str, paths: list[str]) -> np.ndarray:
    """[2, files]: each one's size and time of change."""
    facts = []
    for path in paths:
        try:
            facts.append(_size_and_change(os.stat(os.path.join(root, path))))  # noqa: PTH116, PTH118 (twice as fast)
        except OSError:
            facts.append((-1, 0))
    return np.array(facts, np.int64).T


def _size_and_change(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


def _fill(found: np.ndarray, earlier: dict[int, np.ndarray], among: np.ndarray | bool = True) -> np.ndarray:
    """Takes over the digests in `earlier` whose other facts are still true. Gives whether it has each path."""
    if np.array_equal(earlier[PATH], found[PATH]):
        rows, is_there = np.s_[:], np.ones(found.shape[1], bool)
    else:
        rows, is_there = look_up(earlier[PATH], found[PATH])  # type: ignore[assignment]
    applies = is_there & among
    for fact in earlier.keys() & {SIZE, CHANGED}:
        applies &= earlier[fact][rows] == found[fact]
    np.copyto(found[CONTENT], earlier[CONTENT][rows], where=applies)
    return is_there


def _read_the_rest(found: np.ndarray, root: Path, paths: PackedStrings, earlier: np.ndarray, file: Path) -> None:
    if not len(unread := np.flatnonzero(found[CONTENT] == UNREADABLE)):
        return
    if len(unread) > FILES_AT_ONCE:
        log.info("Checking %s images. This is done once", f"{len(unread):,}")
    examine = partial(_examine, trust_signatures=len(paths) > MANY_IMAGES)
    try:
        for start, facts in enumerate(_in_parts(examine, root, paths, unread, "Checking images")):
            found[SIZE:, unread[start * FILES_AT_ONCE :][:FILES_AT_ONCE]] = facts
    finally:  # also after Ctrl-C
        if (found[CONTENT, unread] != UNREADABLE).any():
            others = earlier[:, ~look_up(found[PATH], earlier[PATH])[1]] if earlier.size else earlier
            with suppress(UserError), atomic_file(file) as output:  # a full cache must not stop the run
                np.save(output, np.hstack([found, others]) if others.size else found)


def picture_looks(root: Path, paths: PackedStrings, *, mirrored: bool = False) -> np.ndarray:
    """Each image's look, [images, 32], or zeros if it cannot be read. If `mirrored`, [images, 64] with the mirror's."""
    parts = _in_parts(partial(_looks, mirrored=mirrored), root, paths, np.arange(len(paths)), "Looking at images")
    return np.frombuffer(b"".join(parts), np.uint8).reshape(-1, LOOK_BYTES * (1 + mirrored))


def _looks(root: str, paths: list[str], mirrored: bool) -> bytes:
    looks = []
    for path in paths:
        try:
            image = load_image(Path(root, path), enough=(256, 256))
            looks.append(look_of(image) + (mirrored_look_of(image) if mirrored else b""))
        except UnreadableImage:
            looks.append(bytes(LOOK_BYTES * (1 + mirrored)))
    return b"".join(looks)


def _in_parts(
    work: Callable[[str, list[str]], T], root: Path, paths: PackedStrings, rows: np.ndarray, title: str
) -> Iterator[T]:
    """Threads hide a network disk's delay. Only for very many files are processes worth starting."""
    from joblib import Parallel, delayed

    parts, in_processes = (
        [rows[n : n + FILES_AT_ONCE] for n in range(0, len(rows), FILES_AT_ONCE)],
        len(rows) > MANY_IMAGES,
    )
    workers = -1 if in_processes else max(1, min(8, len(parts)))
    pool = Parallel(workers, "loky" if in_processes else "threading", return_as="generator")
    return iter(
        progress(pool(delayed(work)(str(root), list(paths.take(part))) for part in parts), title, total=len(parts))
    )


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
