"""Brings an index up to date with a folder of images."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from tbps import limits
from tbps.datasets.images import SUFFIXES
from tbps.errors import UserError
from tbps.search.embedder import Embedder
from tbps.search.store import ImageFile, Store
from tbps.utils.directory import exclusive, makedir
from tbps.utils.logs import progress

# Kept with the index, so that a search scores as the model did when it was indexed.
RECORDED_SETTINGS = {"image_size", "flip_test", "precision", "focal_type", "lambda_softmax", "losses", "language_model"}


@dataclass
class Changes:
    """What an update did, in numbers of images."""

    encoded: int = 0
    unchanged: int = 0
    dropped: int = 0
    unreadable: list[str] = field(default_factory=list)  # a message each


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
    if encoder.fingerprint() != store.about["fingerprint"]:
        raise UserError(
            f"{store.folder} was made with a different model: {', '.join(store.about['model'].values())}, as it was "
            "then. Use that model with the same --image_size and --flip_test, or index into a new --out."
        )


def _walk(folder: Path, unreadable: list[str]) -> Iterator[ImageFile]:
    for parent, _, names in os.walk(folder, onerror=lambda error: unreadable.append(str(error))):
        for path in (Path(parent, name) for name in names if name.lower().endswith(SUFFIXES)):
            if path.is_file():
                status = path.stat()
                yield ImageFile(os.fsencode(path.relative_to(folder).as_posix()), status.st_size, status.st_mtime_ns)
            else:
                unreadable.append(f"Cannot read the image {path}: it is a broken link, or not a file.")


def update_index(folder: Path, out: Path, encoder: Embedder) -> Changes:
    """Makes the index `out` of the images below `folder`, or brings it up to date."""
    check_folders(folder, out)
    changes = Changes()
    present = set(progress(_walk(folder, changes.unreadable), "Finding images"))
    if len(present) > limits.INDEX_IMAGES:
        raise UserError(f"{folder} has more images than the limit of {limits.INDEX_IMAGES:,}. Index it in parts.")
    if not present and not Store.exists(out):
        raise UserError(f"{folder} has no images ({', '.join(SUFFIXES)}). Give the folder that holds them.")
    makedir(out)
    with exclusive(out):
        store = _open_store(folder, out, encoder)
        known = store.files()
        store.drop(known - present)
        changes.unchanged = len(known & present)
        changes.dropped = len({file.name for file in known} - {file.name for file in present})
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


def _open_store(folder: Path, out: Path, encoder: Embedder) -> Store:
    about = {
        "images": str(folder.resolve()),
        "model": encoder.origin,
        "settings": encoder.recorded_settings(),
        "folder": str(out.resolve()),
    }
    if not Store.exists(out):
        return Store.create(out, about | {"fingerprint": encoder.fingerprint(), "shapes": encoder.image_shapes()})
    store = Store(out)
    check_model(store, encoder)
    store.update_about(about)  # the images or the model may have moved
    return store
