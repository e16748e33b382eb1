"""Brings an index up to date with a folder of crops, or of footage."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tbps import limits
from tbps.encoders.protocol import Embedder
from tbps.errors import UserError
from tbps.footage.detection import Detection
from tbps.footage.files import ImageFile, check_source, describe_kinds, file_digest, find_files, nothing_found
from tbps.footage.video import damage_message, is_video
from tbps.search.encoding import Changes, Encoding, describe_file
from tbps.search.listing import CHANGED, GONE, KNOWN, PRESENT, TO_DO, UNCHANGED, UNDATED, Listing, listed
from tbps.search.selection import save_filter_table
from tbps.search.store import Store
from tbps.utils.directory import exclusive, makedir
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

MANY_IMAGES = 50  # losing more than half of an index, and at least this many items, looks like an accident
# Kept with the index, so that a search scores as the model did when it was indexed.


def check_folders(folder: Path, out: Path) -> None:
    """Refuses an `out` that is neither new nor the index of `folder`, which may also be one file."""
    check_source(folder)
    if Store.exists(out):
        _root(folder, out)
    elif out.is_file() or any(path.suffix != ".f32" for path in out.glob("[!.]*")):
        raise UserError(f"--out {out} exists and is not an index. Choose a new or empty folder.")


def _root(source: Path, out: Path) -> Path:
    """The folder that the index's names start from. One file may lie anywhere below it."""
    folder = (source if source.is_dir() else source.parent).resolve()
    if not Store.exists(out):
        return folder
    store = Store(out)
    earlier = Path(store.about["images"])
    if source.is_file() and folder.is_relative_to(moved := store.locate(str(earlier))):
        return moved
    if source.is_file() or (earlier.is_dir() and not earlier.samefile(folder)):
        raise UserError(f"{out} is the index of {earlier}, not of {source}. Choose another --out.")
    return folder


def check_model(store: Store, encoder: Embedder) -> None:
    """Refuses any model but the one that the index was made with."""
    about = store.about
    if encoder.stamp and encoder.stamp == about.get("stamp"):
        return
    if encoder.fingerprint() != about["fingerprint"]:
        raise UserError(
            f"{store.folder} was made with a different model: {', '.join(about['model'].values())}, as it was "
            "then. Use that model, with the same image size, positions and mirror averaging, or make a new index."
        )
    if "tokenizer" in about and encoder.tokenizer_digest() != about["tokenizer"]:  # format 1 did not record it
        raise UserError(
            f"{store.folder} was made with a different model: the weights are the same, but the tokenizer is not. "
            "Use the original tokenizer, or make a new index."
        )


def check_detection(store: Store, asked: dict[str, Any] | None) -> None:
    """Refuses to mix crops with footage in one index, or two ways of finding people."""
    recorded, fix = store.about.get("detection"), "or choose another --out"
    if asked is not None and not recorded:
        raise UserError(f"{store.folder} is an index of crops. Drop --detect, {fix}.")
    if recorded and asked is None:
        raise UserError(f"{store.folder} is an index of footage. Add --detect, {fix}.")
    for name, value in (asked or {}).items():
        has_moved = (
            recorded and name == "detector" and Path(recorded[name]).is_absolute() and not Path(recorded[name]).exists()
        )
        if recorded and value != recorded[name] and not has_moved:
            raise UserError(f"{store.folder} was made with --{name} {recorded[name]}. Drop that flag, {fix}.")


def describe_passed_over(changes: Changes) -> str:
    """What an update did not look at, in one line, or ""."""
    return describe_kinds(changes.passed_over)


def update_index(
    folder: Path, out: Path, encoder: Embedder, *, drop_missing: bool = False, detection: Detection | None = None
) -> Changes:
    """Makes the index `out` of the files below `folder`, or brings it up to date. Given one file, it adds just that.

    Without `detection`, each picture is a crop. If most of the indexed files are gone, as when a drive is not mounted,
    it refuses unless `drop_missing` is set.
    """
    check_folders(folder, out)
    root, changes = _root(folder, out), Changes(people=0 if detection else None)
    source = root if folder.is_dir() else folder.parent.resolve() / folder.name
    found = find_files(source, root, bool(detection), changes.passed_over, changes.unreadable)
    with listed(progress(found, "Finding files")) as listing:
        if listing.count(PRESENT) > limits.INDEX_IMAGES:
            raise UserError(f"{folder} has more images than the limit of {limits.INDEX_IMAGES:,}. Index it in parts.")
        if not listing.count(PRESENT) and (folder.is_file() or not Store.exists(out)):
            raise nothing_found(folder, bool(detection), changes.passed_over)
        makedir(out)
        with exclusive(out):
            store = _open_store(root, out, encoder, detection)
            listing.compare_with(store)
            if folder.is_dir() and not drop_missing:
                _refuse_to_lose_most(root, store, listing)
            store.update_about(_places(root, out, encoder, detection))  # the images or the model may have moved
            if lost := store.repair():
                log.warning("The features of %d files were missing from %s, so those are encoded again", lost, out)
            for part in listing.parts(GONE) if folder.is_dir() else []:
                store.drop(set(part))
                changes.dropped += len(part)
            for part in listing.parts(CHANGED):
                store.drop({file for file in part if not _is_same_video(root, store, file)})
            listing.compare_with(store)
            changes.unchanged = listing.count(UNCHANGED)
            _complete_format_1(root, store, listing)
            with progress(None, "Indexing", total=listing.count(TO_DO)) as bar:
                encoding = Encoding(root, store, encoder, changes, bar)
                for part in listing.parts(TO_DO):
                    if detection:
                        encoding.add_footage(part, detection)
                    else:
                        encoding.add_crops(part)
            save_filter_table(store)
    with store.reading() as catalogue:
        damaged = catalogue.execute("SELECT name, damage FROM files WHERE damage NOT NULL")
        changes.unreadable += [damage_message(root / os.fsdecode(name), damage) for name, damage in damaged]
    return changes


def _refuse_to_lose_most(root: Path, store: Store, listing: Listing) -> None:
    known, present = listing.count(KNOWN), listing.count(PRESENT)
    missing = sum(not (root / os.fsdecode(file.name)).exists() for part in listing.parts(GONE) for file in part)
    items = missing * store.rows()[0] / max(known, 1)  # roughly, since one video holds many
    if missing and (not present or (max(missing, items) >= MANY_IMAGES and missing > known / 2)):
        raise UserError(
            f"{missing:,} of the {known:,} indexed images are no longer in {root}, so the index was left as "
            "it is. Check that the drive is mounted. If they are really gone, add --drop_missing."
        )


def _is_same_video(root: Path, store: Store, file: ImageFile) -> bool:
    """Copying a video changes its time. If its bytes are the same, the new time is noted, and hours are saved."""
    if not is_video((path := root / os.fsdecode(file.name)).name) or not os.access(path, os.R_OK):
        return False
    values = file.modified, file.name, file.size, file_digest(path)
    with store.writing() as catalogue:
        times = "modified = ?1, taken = CASE WHEN abs(taken - modified / 1e9) < 1e-6 THEN ?1 / 1e9 ELSE taken END"
        return bool(
            catalogue.execute(f"UPDATE files SET {times} WHERE (name, size, digest) = (?2, ?3, ?4)", values).rowcount
        )


def _complete_format_1(root: Path, store: Store, listing: Listing) -> None:
    """Adds each picture's digest and time, which the first release did not record."""
    for part in listing.parts(UNDATED):
        records = []
        for file in progress(part, "Reading the pictures' times"):
            with suppress(OSError):
                records.append((*describe_file(root / os.fsdecode(file.name), file)[:2], file.name))
        with store.writing() as catalogue:
            catalogue.executemany("UPDATE files SET digest = ?, taken = ? WHERE name = ?", records)


def _places(root: Path, out: Path, encoder: Embedder, detection: Detection | None) -> dict[str, Any]:
    return {
        "detection": detection and detection.record(),
        "images": str(root),
        "model": encoder.origin,
        "settings": encoder.recorded_settings(),
        "folder": str(out.resolve()),
        "stamp": encoder.stamp,
        "tokenizer": encoder.tokenizer_digest(),
    }


def _open_store(root: Path, out: Path, encoder: Embedder, detection: Detection | None) -> Store:
    if not Store.exists(out):
        made_with = {"fingerprint": encoder.fingerprint(), "shapes": encoder.image_shapes()}
        return Store.create(out, _places(root, out, encoder, detection) | made_with)
    store = Store(out)
    check_model(store, encoder)
    check_detection(store, detection.record() if detection else None)
    return store
