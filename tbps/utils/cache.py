"""Where tbps keeps what it has worked out once, and could work out again. Only its user can read it."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_cache_path

from tbps.utils.logs import log

KINDS = ("tables", "images", "phrases", "models", "backbones", "sentences")
KEPT_SECONDS = 30 * 86400  # since an entry was last used
PACKAGE = Path(__file__).parents[1]
MODEL_CODE = ("inference", "methods", "models", "settings")  # the folders that decide what a model computes


def _folder(kind: str) -> Path:
    return Path(os.environ.get("TBPS_CACHE") or user_cache_path("tbps"), kind)


@contextmanager
def cache_entry(kind: str, key: object, sources: Sequence[Path]) -> Iterator[Path]:
    """Gives the path of what is kept for this key, which may not exist yet. Meanwhile, other processes wait for it.

    It is kept only as long as all of its `sources` exist.
    """
    folder = _folder(kind)
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(_stand_in_for(folder).name)
    path = folder / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    with FileLock(path.with_suffix(".lock")):
        with suppress(OSError):
            path.with_suffix(".sources").write_text(json.dumps([str(source.absolute()) for source in sources]))
        yield path


@cache
def model_code_digest() -> str:
    """Hashes the `MODEL_CODE`, for the key of what a model yields. Unlike the version, it changes with every edit."""
    files = sorted(file for folder in MODEL_CODE for file in (PACKAGE / folder).rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def remembered(kind: str, key: object, compute: Callable[[], Any]) -> Any:
    """Gives the plain data that an earlier command computed for this key, or else computes and keeps it."""
    with cache_entry(kind, (key, model_code_digest()), []) as path:
        with suppress(OSError, ValueError):  # it is absent, or was cut short
            return json.loads(path.read_bytes())
        value = compute()
        with suppress(OSError):  # a full disk must not stop a command
            path.write_text(json.dumps(value))
        return value


def tidy_cache() -> None:
    """Deletes the entries whose data set is gone, or that have not been used for a month."""
    for folder in map(_folder, KINDS):
        with suppress(OSError):
            folder.chmod(0o700)
            for path in folder.glob("[0-9a-f]" * 32):
                with suppress(OSError), FileLock(path.with_suffix(".lock"), timeout=0):  # unless it is being made
                    _delete_unless_needed(path)


def _delete_unless_needed(entry: Path) -> None:
    sources = entry.with_suffix(".sources")
    with suppress(OSError, ValueError):
        is_recent = time.time() - sources.stat().st_mtime < KEPT_SECONDS
        if is_recent and all(Path(source).exists() for source in json.loads(sources.read_text())):
            return
    if entry.is_dir():
        shutil.rmtree(entry)
    else:
        entry.unlink()
    sources.unlink(missing_ok=True)


@cache
def _stand_in_for(folder: Path) -> tempfile.TemporaryDirectory[str]:
    log.warning("%s cannot be written, so every start reads all the data again. Set TBPS_CACHE to a folder", folder)
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
