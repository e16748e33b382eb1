"""Brings an index up to date with a folder of images."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbps import limits
from tbps.datasets.images import SUFFIXES, UNREAD_SUFFIXES
from tbps.errors import UserError
from tbps.search.embedder import Embedder
from tbps.search.store import ImageFile, Store
from tbps.utils.directory import exclusive, makedir
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

SYSTEM_FOLDERS = (
    "@eadir",
    "@recycle",
    "#recycle",
    "#snapshot",
    "$recycle.bin",
    "__macosx",
    "system volume information",
)
MANY_IMAGES = 50  # losing more than half of an index, and at least this many, looks like an accident
# Kept with the index, so that a search scores as the model did when it was indexed.
RECORDED_SETTINGS = {"image_size", "flip_test", "precision", "focal_type", "lambda_softmax", "losses", "language_model"}


@dataclass
class Changes:
    """What an update did, in numbers of images."""

    encoded: int = 0
    unchanged: int = 0
    dropped: int = 0
    unreadable: list[str] = field(default_factory=list)  # a message each
    passed_over: Counter[str] = field(default_factory=Counter)  # what was not looked at, by kind


def check_folders(folder: Path, out: Path) -> None:
    """Refuses an `out` that is neither new nor the index of `folder`."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the images.")
    if Store.exists(out):
        earlier = Path(Store(out).about["images"])
        if earlier.is_dir() and not earlier.samefile(folder):
            raise UserError(f"{out} is the index of {earlier}, not of {folder}. Choose another --out.")
    elif out.is_file() or any(path.suffix != ".f32" for path in out.glob("[!.]*")):
        raise UserError(f"--out {out} exists and is not an index. Choose a new or empty folder.")


def check_model(store: Store, encoder: Embedder) -> None:
    """Refuses any model but the one that the index was made with."""
    is_same_file = encoder.stamp and encoder.stamp == store.about.get("stamp")
    if not is_same_file and encoder.fingerprint() != store.about["fingerprint"]:
        raise UserError(
            f"{store.folder} was made with a different model: {', '.join(store.about['model'].values())}, as it was "
            "then. Use that model, with the same image size and mirror averaging, or make a new index."
        )


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in SYSTEM_FOLDERS


def _walk(folder: Path, changes: Changes) -> Iterator[ImageFile]:
    unreadable, passed_over = changes.unreadable, changes.passed_over
    for parent, folders, names in os.walk(folder, onerror=lambda error: unreadable.append(str(error))):
        passed_over.update("hidden or system folders" for name in folders if _is_hidden(name))
        passed_over.update("links to folders" for name in folders if Path(parent, name).is_symlink())
        folders[:] = [name for name in folders if not _is_hidden(name)]
        for path in (Path(parent, name) for name in names):
            if not path.name.lower().endswith(SUFFIXES) or _is_hidden(path.name):
                passed_over[_kind(path)] += 1
                continue
            if path.is_file():
                status = path.stat()
                yield ImageFile(os.fsencode(path.relative_to(folder).as_posix()), status.st_size, status.st_mtime_ns)
            else:
                unreadable.append(f"Cannot read the image {path}: it is a broken link, or not a file.")


def _kind(path: Path) -> str:
    if _is_hidden(path.name):
        return "hidden files"
    if path.suffix.lower() in UNREAD_SUFFIXES:
        return f"{path.suffix.lower()} pictures (convert them to JPEG)"
    return "files that are not pictures"


def describe_passed_over(changes: Changes) -> str:
    """What an update did not look at, in one line, or ""."""
    counts = ", ".join(f"{count:,} {kind}" for kind, count in changes.passed_over.items())
    return f"Passed over: {counts}." if counts else ""


def update_index(folder: Path, out: Path, encoder: Embedder, *, drop_missing: bool = False) -> Changes:
    """Makes the index `out` of the images below `folder`, or brings it up to date.

    If most of the indexed images are gone, as when a drive is not mounted, it refuses unless `drop_missing` is set.
    """
    check_folders(folder, out)
    changes = Changes()
    present = set(progress(_walk(folder, changes), "Finding images"))
    if len(present) > limits.INDEX_IMAGES:
        raise UserError(f"{folder} has more images than the limit of {limits.INDEX_IMAGES:,}. Index it in parts.")
    if not present and not Store.exists(out):
        message = f"{folder} has no images ({', '.join(SUFFIXES)}). Give the folder that holds them."
        raise UserError(f"{message} {describe_passed_over(changes)}".strip())
    makedir(out)
    with exclusive(out):
        store = _open_store(folder, out, encoder)
        known = store.files()
        gone = {file.name for file in known} - {file.name for file in present}
        missing = sum(not (folder / os.fsdecode(name)).exists() for name in gone)
        if missing and not drop_missing and (not present or (missing >= MANY_IMAGES and missing > len(known) / 2)):
            raise UserError(
                f"{missing:,} of the {len(known):,} indexed images are no longer in {folder}, so the index was left as "
                "it is. Check that the drive is mounted. If they are really gone, add --drop_missing."
            )
        store.update_about(_places(folder, out, encoder))  # the images or the model may have moved
        if lost := store.repair():
            log.warning("The features of %d images were missing from %s, so those are encoded again", lost, out)
            known = store.files()
        store.drop(known - present)
        changes.unchanged, changes.dropped = len(known & present), len(gone)
        _encode(folder, sorted(present - known), encoder, store, changes)
    return changes


def _encode(folder: Path, files: list[ImageFile], encoder: Embedder, store: Store, changes: Changes) -> None:
    """A thread writes each batch to the disk while the next one is encoded."""
    writing = None
    with (
        ThreadPoolExecutor(1) as writer,
        closing(encoder.embed_files(folder, [os.fsdecode(file.name) for file in files])) as batches,
        progress(None, "Encoding images", total=len(files)) as bar,
    ):
        for batch in batches:
            changes.unreadable += batch.errors
            if batch.numbers:
                if writing:
                    writing.result()
                writing = writer.submit(store.add, [files[number] for number in batch.numbers], batch.features)
                changes.encoded += len(batch.numbers)
            bar.update(len(batch.numbers) + len(batch.errors))
        if writing:
            writing.result()


def _places(folder: Path, out: Path, encoder: Embedder) -> dict[str, Any]:
    return {
        "images": str(folder.resolve()),
        "model": encoder.origin,
        "settings": encoder.recorded_settings(),
        "folder": str(out.resolve()),
        "stamp": encoder.stamp,
    }


def _open_store(folder: Path, out: Path, encoder: Embedder) -> Store:
    if not Store.exists(out):
        made_with = {"fingerprint": encoder.fingerprint(), "shapes": encoder.image_shapes()}
        return Store.create(out, _places(folder, out, encoder) | made_with)
    store = Store(out)
    check_model(store, encoder)
    return store
