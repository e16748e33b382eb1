"""Files and folders. The first four functions are NAFS's."""

import csv
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from tbps.utils.errors import UserError, refusing, without_password

PathLike = str | os.PathLike[str]
Plain = dict[str, Any]  # what a JSON file or a checkpoint holds, before it has been checked

FIGURE_FORMATS = (".png", ".pdf", ".svg")
LOCK_SECONDS = 10  # a process that was just killed may still hold its lock


def makedir(root: PathLike) -> None:
    """Makes a folder and its parents, unless it exists."""
    if without_password(str(root)) != str(root) and not Path(root).is_dir():
        raise UserError(f"{root} holds a password, as a database's address does. Give the path of a folder or a file.")
    Path(root).mkdir(parents=True, exist_ok=True)


def write_json(data: object, root: PathLike) -> None:
    """Writes `data` to the file `root`, or to `data.json` in it if it is a folder."""
    path = Path(root) / "data.json" if Path(root).is_dir() else root
    write_text(path, json.dumps(data, indent=2) + "\n")


def check_exists(root: PathLike) -> bool:
    """Whether the file or folder exists."""
    return Path(root).exists()


def check_file(root: PathLike, keyword: str) -> None:
    """Raises a `RuntimeError` that starts with `keyword` if the file is missing."""
    if not Path(root).is_file():
        raise RuntimeError(f"{keyword}: there is no file {root}")


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a byte-order mark."""
    with opened_text(path) as file:
        return file.read()


@contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    """Opens a UTF-8 file for reading, with or without a byte-order mark."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: "CSV UTF-8").') from None


def read_json(path: Path) -> Any:
    """Reads a JSON file that tbps wrote."""
    with refusing(f"{path} is not valid JSON", "Write it again, or move it away.", ValueError, RecursionError):
        return json.loads(read_text(path))


def check_format(place: object, version: object, newest: int) -> None:
    """Refuses a stored format that this release does not know."""
    if version not in range(1, newest + 1):
        raise UserError(f"{place} has format version {version}, which needs a newer tbps.")


def check_writable(path: PathLike, flag: str, suffixes: tuple[str, ...] = ()) -> None:
    """Refuses an output file that cannot be written, before any work is done for it."""
    nearest = next(folder for folder in Path(path).absolute().parents if folder.exists())
    if Path(path).is_dir():
        raise UserError(f"{flag} {path} is a folder. Give the name of a file.")
    if suffixes and Path(path).suffix.lower() not in suffixes:
        raise UserError(f"{flag} {path}: end the name with {', '.join(suffixes)}.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"{flag} {path} cannot be written: {nearest} is not a writable folder. Choose another place.")


def digest(content: bytes) -> int:
    """Gives 64 bits of SHA-256. Among ten million images, a chance match has a probability of 3 in a million."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def file_digest(path: Path) -> int:
    """Gives the `digest` of a file of any size."""
    with path.open("rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8], signed=True)


def copy_file(source: Path, target: Path) -> None:
    """Copies a file, whole or not at all."""
    with source.open("rb") as original, atomic_file(target) as copy:
        shutil.copyfileobj(original, copy, 2**24)


def write_text(path: PathLike, text: str) -> None:
    """Writes a UTF-8 file, whole or not at all."""
    write_bytes(path, text.encode(errors="replace"))


def write_bytes(path: PathLike, content: bytes) -> None:
    """Writes a file, whole or not at all."""
    with atomic_file(path) as file:
        file.write(content)


@contextmanager
def atomic_file(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file that takes the name `path` only once it is whole and on disk."""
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


def exclusive(folder: Path, *, wait: bool = True) -> AbstractContextManager[object]:
    """Makes `folder`, and keeps a second command from writing to it until the end of the `with` block."""
    from filelock import FileLock, Timeout

    makedir(folder)
    try:
        return FileLock(folder / ".lock").acquire(LOCK_SECONDS if wait else 0)
    except Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None


def as_text(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would read as a formula."""
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def printable(text: str) -> str:
    """Escapes control characters, which must not act on a terminal."""
    return text if text.isprintable() else ascii(text)


def csv_bytes(rows: Iterable[Iterable[object]]) -> bytes:
    """Makes a CSV file that a spreadsheet shows as it was written: strings stay text, and numbers stay numbers."""
    text = io.StringIO()
    csv.writer(text).writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    # Excel needs a byte-order mark to take it for UTF-8. Other programs are better off without one.
    return text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig", errors="replace")
