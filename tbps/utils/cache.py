"""Where tbps keeps what it has worked out once, and could work out again."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

log = logging.getLogger(__name__)


@contextmanager
def cache_entry(kind: str, key: object) -> Iterator[Path]:
    """The path of what is kept for this key, which may not exist yet. Meanwhile, other processes wait for it."""
    folder = Path(os.environ.get("TBPS_CACHE") or user_cache_path("tbps"), kind)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        folder = Path(_stand_in_for(folder).name)
    path = folder / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]
    with FileLock(path.with_suffix(".lock")):
        yield path


@cache
def _stand_in_for(folder: Path) -> tempfile.TemporaryDirectory[str]:
    log.warning("%s cannot be written, so every start reads all the data again. Set TBPS_CACHE to a folder", folder)
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
