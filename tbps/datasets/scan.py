"""The one pass over a set of image files, which checks each and takes its digest."""

import hashlib
import os
import posixpath
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from tbps.datasets import SPLITS, Fault
from tbps.datasets.images import (
    PERCEPTUAL_HASH_BYTES,
    has_sound_header,
    hash_both_ways,
    hash_rows,
    load_image,
    perceptual_hash,
)
from tbps.datasets.records import PackedStrings
from tbps.utils import UnreadableImage, UserError, atomic_file, digest, log, progress
from tbps.utils.cache import cache_entry

T = TypeVar("T")

UNREADABLE = 0  # stands for the digest of a file that cannot be read
MISSING = (-1, 0)  # stands for the size and the time of change of a file that cannot be opened
# Past this number, a run judges a JPEG or PNG by its first bytes, and takes no perceptual hashes.
MANY_IMAGES = 500_000
SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n")
FILES_A_THREAD = 256  # at a time
FILES_A_PROCESS = 2048
CACHE_VERSION = 1
PATH, SIZE, CHANGED, CONTENT = range(4)  # the rows of what the cache remembers of the files


def path_digests(paths: PackedStrings) -> np.ndarray:
    """Gives the digest of each path's text."""
    whole = (hashlib.sha256(text).digest() for part in paths.parts() for text in part.to_pylist())
    return np.fromiter(whole, "S8", len(paths)).view(">i8").astype(np.int64)


def look_up(keys: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives a row of `keys` for each wanted value, and whether that row really holds it."""
    order = np.argsort(keys, kind="stable")
    wanted_order = np.argsort(wanted)  # searching in order is many times as fast
    rows = np.empty(len(wanted), np.int64)
    rows[wanted_order] = order[np.searchsorted(keys[order], wanted[wanted_order]).clip(max=len(keys) - 1)]
    return rows, keys[rows] == wanted


@dataclass(frozen=True)
class Scan(Generic[T]):
    """What was found in some image files."""

    root: Path
    facts: np.ndarray  # [3, files]: each one's size, time of change, and digest
    features: dict[str, T]  # by path, what `describe` gave
    errors: dict[str, str]  # by path, why a file cannot be read

    @property
    def digests(self) -> np.ndarray:
        """The digest of each file's bytes, or `UNREADABLE`."""
        return self.facts[2]

    def faults(self) -> Iterator[Fault]:
        """Yields a fault for each image that is missing or cannot be read."""
        fix = "Restore it, or point --image_dir at the folder that the paths start from."
        for path, error in self.errors.items():
            if os.path.isfile(file := self.root / path):  # noqa: PTH113 (pathlib's fails on a name that is too long)
                yield Fault("unreadable_image", error)
            else:
                yield Fault("missing_images", f"The image {file} is missing.{_other_case(file)} {fix}")


def refuse_unreadable(root: Path, bad: Sequence[str], total: int, advice: str = "") -> None:
    """Raises an error if any of the `total` images are `bad`. It explains the first, and counts them by folder."""
    if not bad:
        return
    first = "".join(fault.message for fault in scan_images(root, [bad[0]]).faults())
    folders = Counter(map(posixpath.dirname, bad)).most_common(20)
    counts = "; ".join(f"{count:,} in {root / folder}" for folder, count in folders)
    summary = f"In all, {len(bad):,} of {total:,} images are missing or damaged ({counts}). `tbps check` lists them."
    raise UserError(f"{first} {summary} {advice}".strip())


def _other_case(path: Path) -> str:
    """Gives a hint if the file is there with other capital letters."""
    names = _names_by_case(path.parent, path.parent.stat().st_mtime_ns) if os.path.isdir(path.parent) else {}  # noqa: PTH112
    found = names.get(path.name.lower())
    return f" {path.name} is there as {found}: letter case matters." if found else ""


@lru_cache(maxsize=1)
def _names_by_case(folder: Path, modified: int) -> dict[str, str]:
    return {path.name.lower(): path.name for path in folder.iterdir()}


def scan_images(root: Path, paths: Sequence[str], describe: Callable[[Path], T] | None = None) -> Scan[T]:
    """Reads each file, takes its digest, and checks its header. `describe` takes the place of that check."""
    parts = list(_in_parts(partial(_scan_part, describe=describe), root, paths, "Reading"))
    return Scan(
        root,
        np.hstack([np.empty((3, 0), np.int64), *(part.facts for part in parts)]),
        {path: feature for part in parts for path, feature in part.features.items()},
        {path: error for part in parts for path, error in part.errors.items()},
    )


def _in_parts(work: Callable[[str, list[str]], T], root: Path, paths: Sequence[str], verb: str) -> Iterator[T]:
    """Shares out the files. Threads hide a network disk's delay, and processes are worth starting for very many."""
    from joblib import Parallel, delayed

    in_processes = len(paths) > MANY_IMAGES
    size = FILES_A_PROCESS if in_processes else FILES_A_THREAD
    count = len(range(0, len(paths), size))
    workers = -1 if in_processes else max(1, min(8, count))
    pool = Parallel(workers, "loky" if in_processes else "threading", return_as="generator")
    waiting = iter(paths)
    results = pool(delayed(work)(str(root), list(islice(waiting, size))) for _ in range(count))
    return iter(progress(results, f"{verb} images", total=count))


def _scan_part(
    root: str, paths: list[str], describe: Callable[[Path], T] | None = None, trust_signatures: bool = False
) -> Scan[T]:
    """With `trust_signatures`, a file that starts like a JPEG or PNG is taken for one."""
    facts = []
    features = {}
    errors = {}
    for path in paths:
        try:
            with open(os.path.join(root, path), "rb", buffering=0) as file:  # noqa: PTH118, PTH123 (twice as fast)
                status = _size_and_change(os.fstat(file.fileno()))
                content = file.read()
        except OSError:
            status = MISSING
            content = b""
        try:
            if describe:
                features[path] = describe(Path(root, path))
            elif not (trust_signatures and content.startswith(SIGNATURES)) and not has_sound_header(path, content):
                load_image(Path(root, path))  # which says what is wrong
        except UnreadableImage as error:
            errors[path] = str(error)
        facts.append((*status, digest(content) if content and path not in errors else UNREADABLE))
    return Scan(Path(root), np.array(facts, np.int64).T, features, errors)


def _size_and_change(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, max(status.st_mtime_ns, status.st_ctime_ns)


def content_digests(root: Path, paths: Sequence[str]) -> np.ndarray:
    """Gives the digest of each file's bytes."""
    return scan_images(root, paths, lambda path: None).digests


def checked_digests(root: Path, paths: Sequence[str]) -> np.ndarray:
    """Gives the digest of each image. One that is missing or damaged is an error."""
    scan: Scan[None] = scan_images(root, paths)
    refuse_unreadable(root, list(scan.errors), len(paths))
    return scan.digests


def perceptual_hashes(root: Path, paths: Sequence[str], *, mirrored: bool = False) -> np.ndarray:
    """Gives each picture's perceptual hash, [files, 32], or zeros for one that cannot be read.

    If `mirrored`, each row is followed by that of the picture's mirror image.
    """
    hash_of = hash_both_ways if mirrored else perceptual_hash
    hashes = scan_images(root, paths, lambda path: hash_of(load_image(path, enough=(256, 256)))).features
    return hash_rows(b"".join(hashes.get(path, bytes((1 + mirrored) * PERCEPTUAL_HASH_BYTES)) for path in paths))


# A run's scan, which the cache remembers


@dataclass(frozen=True)
class ImageTable:
    """The images of a run, one row each. A checkpoint stores it, so it names no file."""

    path: np.ndarray  # digests of the paths
    size: np.ndarray  # in bytes
    content: np.ndarray  # digests of the files
    split: np.ndarray  # places in `SPLITS`

    @property
    def trained(self) -> np.ndarray:
        """The digests of the training images, in the records' order."""
        return self.content[self.split == SPLITS.index("train")]

    def splits_of(self, root: Path, paths: PackedStrings, skipped: "np.typing.ArrayLike") -> list[str]:
        """Gives each of these images the split that its content has here, or "". The path only breaks ties.

        `skipped` has the digests of the paths that training left out as unreadable. Those count as training images.
        """
        contents = content_digests(root, paths)
        same_file, has_file = look_up(self.path ^ self.content, (path_keys := path_digests(paths)) ^ contents)
        same_content, has_content = look_up(self.content, contents)
        splits = np.array(SPLITS)[self.split[np.where(has_file, same_file, same_content)]]
        is_known = has_content & (contents != UNREADABLE)
        return np.select([is_known, np.isin(path_keys, skipped)], [splits, "train"], "").tolist()


def scan_changed_images(
    root: Path, paths: PackedStrings, path_keys: np.ndarray, known: ImageTable | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each file's size, and its digest or `UNREADABLE`. `path_keys` are the `path_digests`.

    A file is not read if it is unchanged since an earlier scan. Where none is remembered, as on another machine, it
    is not read if `known` has it with the same size.
    """
    found = np.zeros((4, len(paths)), np.int64)
    found[PATH] = path_keys
    with cache_entry("images", (CACHE_VERSION, str(root.resolve())), [root]) as file:
        earlier = np.zeros((4, 0), np.int64)
        with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):  # without that file, everything is read
            earlier = np.load(file, "r")
        if earlier.size or known:
            found[SIZE:CONTENT] = np.hstack([*_in_parts(_statuses, root, paths, "Listing")])
        if known:
            _take_over(found, {PATH: known.path, SIZE: known.size, CONTENT: known.content})
        if earlier.size:
            _take_over(found, dict(enumerate(earlier)))
        waiting = unread = np.flatnonzero(found[CONTENT] == UNREADABLE)
        if len(unread) > FILES_A_PROCESS:
            log.info("Checking %s images. This is done once", f"{len(unread):,}")
        work = partial(_scan_part, trust_signatures=len(paths) > MANY_IMAGES)
        try:
            for part in _in_parts(work, root, paths.take(unread), "Checking"):
                done, waiting = np.split(waiting, [len(part.digests)])
                found[SIZE:, done] = part.facts
        finally:  # also after Ctrl-C
            if (found[CONTENT, unread] != UNREADABLE).any():
                others = earlier[:, ~look_up(found[PATH], earlier[PATH])[1]] if earlier.size else earlier
                with suppress(UserError), atomic_file(file) as output:  # a full cache must not stop the run
                    np.save(output, np.hstack([found, others]) if others.size else found)
    return found[SIZE].copy(), found[CONTENT].copy()


def _statuses(root: str, paths: list[str]) -> np.ndarray:
    """Gives each file's size and time of change, [2, files]."""
    facts = []
    for path in paths:
        try:
            facts.append(_size_and_change(os.stat(os.path.join(root, path))))  # noqa: PTH116, PTH118 (twice as fast)
        except OSError:
            facts.append(MISSING)
    return np.array(facts, np.int64).T


def _take_over(found: np.ndarray, earlier: dict[int, np.ndarray]) -> None:
    """Gives the files that `earlier` has their digests from there, or `UNREADABLE` if their other facts changed."""
    is_same_list = np.array_equal(earlier[PATH], found[PATH])
    rows, is_there = (np.s_[:], np.True_) if is_same_list else look_up(earlier[PATH], found[PATH])
    np.copyto(found[CONTENT], earlier[CONTENT][rows], where=is_there)
    for fact in earlier.keys() & {SIZE, CHANGED}:
        found[CONTENT, is_there & (earlier[fact][rows] != found[fact])] = UNREADABLE
