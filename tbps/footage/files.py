"""Finds the pictures and videos below a folder, and counts what it passes over."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

from tbps.datasets.images import SUFFIXES, UNREAD_SUFFIXES
from tbps.footage.video import is_init_segment, is_video
from tbps.utils import UserError

LATEST_FILES = 2000
SYSTEM_NAMES = {"@eadir", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "__macosx", "system volume information"}


class FoundFile(NamedTuple):
    """A picture or a video, as it was when it was found."""

    name: bytes  # relative to the indexed folder, as the file system has it
    size: int
    modified: int  # nanoseconds
    stamp: int  # also changes when another file takes its name

    @classmethod
    def of(cls, name: bytes, status: os.stat_result) -> Self:
        """Takes its size and times from what the file system says of it."""
        return cls(name, status.st_size, status.st_mtime_ns, (status.st_ctime_ns ^ status.st_ino) % 2**63)


def check_source(source: Path) -> None:
    """Refuses anything but a folder or a file."""
    if not source.is_dir() and not source.is_file():
        raise UserError(f"{source} is not a folder or a file. Give the folder that holds the images.")


def describe_kinds(passed_over: Counter[str]) -> str:
    """Says in one line what was passed over, or gives "" if nothing was."""
    counts = ", ".join(f"{count:,} {kind}" for kind, count in passed_over.items())
    return f"Passed over: {counts}." if counts else ""


def nothing_found(source: Path, videos: bool, passed_over: Counter[str]) -> UserError:
    """The error for a folder with nothing to read."""
    message = f"{source} has no images ({', '.join(SUFFIXES)}){' or videos' if videos else ''}."
    return UserError(f"{message} Give the folder that holds them. {describe_kinds(passed_over)}".strip())


def check_has_files(source: Path, videos: bool) -> None:
    """Refuses a folder with nothing to read. It stops at the first file that it finds."""
    passed_over = Counter[str]()
    if not any(find_files(source, source.parent, videos, passed_over, [])):
        raise nothing_found(source, videos, passed_over)


def is_mostly_videos(source: Path) -> bool:
    """Tells whether it has at least as many videos as pictures, which a recorder may leave as previews."""
    names = [entry.name for entry in islice(_below(source, Counter(), []), 10_000) if not _is_hidden(entry.name)]
    return sum(map(is_video, names)) >= max(1, sum(name.lower().endswith(SUFFIXES) for name in names))


def find_files(
    source: Path, root: Path, videos: bool, passed_over: Counter[str], unreadable: list[str]
) -> Iterator[FoundFile]:
    """Gives the files below the folder `source`, or that one file, in no order. Their names start from `root`.

    It counts the other files in `passed_over`, and adds a message to `unreadable` for each that it cannot look at.
    """
    prefix = (root / "_").as_posix()[:-1]  # cutting this off is several times as quick as `relative_to`
    for path in map(Path, _below(source, passed_over, unreadable)):
        with suppress(FileNotFoundError):  # a recorder has just deleted it
            if kind := _reason_to_pass_over(path, videos):
                passed_over[kind] += 1
            elif path.is_file():
                yield FoundFile.of(os.fsencode(path.as_posix().removeprefix(prefix)), path.stat())
            elif os.path.lexists(path):
                unreadable.append(f"Cannot read the image {path}: it is a broken link, or not a file.")


def changed_paths(source: Path) -> Iterator[set[str]]:
    """Gives at each step the paths that have come or gone since the last, and those of the latest that have changed."""
    listed: set[str] = set()
    latest: dict[str, tuple[int, int, int]] = {}  # asking for every file's times would cost far more than listing them
    while True:
        moved = listed.symmetric_difference(map(os.fspath, _below(source, Counter(), [])))
        listed ^= moved
        stamps = {}
        for path in (*latest, *moved):
            with suppress(OSError):
                stamps[path] = ((status := os.stat(path)).st_ctime_ns, status.st_mtime_ns, status.st_size)  # noqa: PTH116
        yield moved | {path for path, _ in stamps.items() - latest.items()}
        latest = dict(sorted(stamps.items(), key=lambda item: item[1])[-LATEST_FILES:])


def _below(top: Path, passed_over: Counter[str], unreadable: list[str]) -> Iterator[os.DirEntry[str] | Path]:
    """Gives every file below a folder, or else `top` itself. Unlike `os.walk`, it never holds all of a folder's."""
    folders = [top] if os.path.isdir(top) else []  # noqa: PTH112 (pathlib's fails on a drive that has gone)
    if not folders:
        yield top
    while folders:
        try:
            with os.scandir(folders.pop()) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        yield entry
                    elif _is_hidden(entry.name):
                        passed_over["hidden or system folders"] += 1
                    elif entry.is_symlink():
                        passed_over["links to folders"] += 1
                    else:
                        folders.append(Path(entry.path))
        except OSError as error:
            unreadable.append(str(error))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_NAMES


def _reason_to_pass_over(path: Path, videos: bool) -> str:
    if _is_hidden(path.name):
        return "hidden files"
    if videos and is_video(path.name) and is_init_segment(path):
        return "init segments, which are read with their fragments"
    if is_video(path.name):
        return "" if videos else "videos (--detect finds the people in them)"
    if path.suffix.lower() in UNREAD_SUFFIXES:
        return f"{path.suffix.lower()} pictures (convert them to JPEG)"
    return "" if path.name.lower().endswith(SUFFIXES) else "files that are not pictures"
