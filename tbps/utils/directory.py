"""Files and folders. The first four functions are NAFS's."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tbps.errors import UserError

PathLike = str | os.PathLike[str]


def makedir(root: PathLike) -> None:
    """Makes a folder and its parents, unless it exists."""
    Path(root).mkdir(parents=True, exist_ok=True)


def write_json(data: Any, root: PathLike) -> None:
    """Writes `data` to the file `root`, or to `data.json` in it if it is a folder."""
    write_text(Path(root) / "data.json" if Path(root).is_dir() else root, json.dumps(data, indent=2) + "\n")


def check_exists(root: PathLike) -> bool:
    """Whether the file or folder exists."""
    return Path(root).exists()


def check_file(root: PathLike, keyword: str) -> None:
    """Raises a `RuntimeError` that starts with `keyword` if the file is missing."""
    if not Path(root).is_file():
        raise RuntimeError(f"{keyword}: there is no file {root}")


def read_text(path: Path) -> str:
    """The content of a UTF-8 file, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: "CSV UTF-8").') from None


def write_text(path: PathLike, text: str) -> None:
    """Writes a UTF-8 file, whole or not at all."""
    with atomic_file(path) as file:
        file.write(text.encode(errors="replace"))


@contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the name `path` only once it is whole and on disk."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.partial")
    try:
        makedir(path.parent)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Any earlier file of that name is whole. "
            "Free some space or choose another place."
        ) from None


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keeps a second command from writing to `folder` meanwhile."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", timeout=10)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()
