"""Fetches files from the Hugging Face hub."""

from contextlib import AbstractContextManager
from pathlib import Path

from tbps.utils.errors import refusing


def fetching(name: str, fix: str) -> AbstractContextManager[None]:
    """Turns any failure to download or open `name` into one message, which ends with `fix`."""
    return refusing(f"Cannot download or open {name}", fix)


def split_revision(name: str) -> tuple[str, str | None]:
    """Splits `NAME@REVISION` into its two parts. A path that exists is never split."""
    if Path(name).exists():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def download(name: str, file: str) -> Path:
    """Downloads one file of the hub repository `NAME` or `NAME@REVISION`, into a folder named after its commit."""
    from huggingface_hub import hf_hub_download

    repository, revision = split_revision(name)
    return Path(hf_hub_download(repository, file, revision=revision))


def model_file(name: str, file: str) -> Path | None:
    """Finds a file in a model's folder or hub repository, or returns None if that is known to have no such file."""
    if Path(name).exists():
        return path if (path := Path(name, file)).is_file() else None

    from huggingface_hub import _CACHED_NO_EXIST, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError

    try:
        return download(name, file)
    except EntryNotFoundError as error:  # offline, the cache remembers what the hub has said
        repository, revision = split_revision(name)
        is_absent = try_to_load_from_cache(repository, file, revision=revision) is _CACHED_NO_EXIST
        if is_absent or isinstance(error, RemoteEntryNotFoundError):
            return None
        raise
