"""Brings an index up to date with a folder of crops, or of footage."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from tbps.datasets.digests import digest
from tbps.footage.clocks import GUESS, Clocks
from tbps.footage.detection import Detection
from tbps.footage.files import FoundFile, file_digest, find_files, nothing_found
from tbps.footage.video import Video, damage_message, is_video
from tbps.inference.protocol import Embedder, ModelRecord
from tbps.search.indexing.adding import Adder, Changes, held_back_message
from tbps.search.indexing.erasures import Erasures
from tbps.search.indexing.growth import reopen
from tbps.search.indexing.listing import AT_ONCE, Listing, listed
from tbps.search.indexing.models import change_model, check_model, saver
from tbps.search.records import About, File
from tbps.search.stores.store import Store, StoreError
from tbps.utils import limits
from tbps.utils.aliases import Plain
from tbps.utils.errors import UnreadableVideo, UserError
from tbps.utils.logs import progress

log = logging.getLogger(__name__)

MANY_IMAGES = 50  # losing more than half of an index, and at least this many items, looks like an accident


@dataclass(frozen=True)
class Update:
    """What one run of `tbps index` is asked to do."""

    source: Path  # a folder, or one file
    model: Callable[[], Embedder]  # is called only if there is work for it
    record: ModelRecord  # of that model
    detection: Detection | None = None  # without it, each picture is a crop
    clocks: Clocks = field(default_factory=Clocks)
    drop_missing: bool = False  # go on even if most of the indexed files are gone, as when a drive is not mounted
    new_model: bool = False

    def about(self) -> About:
        """Of a new index."""
        return About(str(root_of(self.source, None)), self.record, self.detection.record() if self.detection else None)


def root_of(source: Path, store: Store | None) -> Path:
    """The folder that the index's names start from. One file may lie anywhere below it."""
    folder = (source if source.is_dir() else source.parent).resolve()
    if store is None:
        return folder
    earlier = Path(store.about().images)
    if source.is_file() and folder.is_relative_to(earlier):
        return earlier
    if source.is_file() or (earlier.is_dir() and not earlier.samefile(folder)):
        fix = "If the images have moved, remove that folder first. Otherwise choose another --out"
        raise UserError(f"{store} is the index of {earlier}, not of {source}. {fix}.")
    return folder


def check_detection(store: Store, asked: Plain | None) -> None:
    """Refuses to mix crops with footage in one index, or two ways of finding people."""
    recorded, fix = store.about().detection, "or choose another --out"
    if asked is not None and not recorded:
        raise UserError(f"{store} is an index of crops. Drop --detect, {fix}.")
    if recorded and asked is None:
        raise UserError(f"{store} is an index of footage. Add --detect, {fix}.")
    for name, value in (asked or {}).items():
        own = (recorded or {}).get(name)
        has_moved = name == "detector" and Path(str(own)).is_absolute() and not Path(str(own)).exists()
        if value != own and not has_moved and name != "is_an_object":
            raise UserError(f"{store} was made with --{name} {own}. Drop that flag, {fix}.")


def update_index(store: Store, update: Update) -> Changes:
    """Drops the files that are gone, follows those that have moved, and adds the others."""
    root, detection = root_of(update.source, store), update.detection
    source = root if update.source.is_dir() else update.source.parent.resolve() / update.source.name
    changes = Changes(people=0 if detection else None)
    found = find_files(source, root, bool(detection), changes.passed_over, changes.unreadable)
    with listed(progress(found, "Finding files")) as listing, store.changing():
        _check(store, update, listing, changes)
        if lost := store.repair():
            log.warning("The features of %d files were missing from %s, so those are encoded again", lost, store)
        _compare(store, listing, root, b"" if source == root else os.fsencode(source.relative_to(root).as_posix()))
        if source == root and not update.drop_missing:
            _refuse_to_lose_most(root, store, listing)
        _describe(store, update, root)
        for file in store.files_named(listing.grown()):
            if reopen(store, root, file):
                listing.keep(file.name)
        _drop(store, listing, changes)
        _follow_moves(store, listing)
        _apply_clocks(store)
        if not store.about().model.is_same_as(update.record):
            change_model(store, update.model(), update.record, changes)
        changes.unchanged = listing.present - listing.count_to_do()
        with progress(None, "Indexing", logged=True, unit="files", total=listing.count_to_do()) as bar:
            adder = Adder(store, update.model, changes, bar.update)
            for part in listing.to_do():
                if detection:
                    adder.add_footage(part, detection)
                else:
                    adder.add_crops(part)
    for file in store.files(with_problem=True):
        if file.is_held_back:
            changes.held_back.append(held_back_message(root / os.fsdecode(file.name), file.problem))
        else:
            changes.unreadable.append(damage_message(root / os.fsdecode(file.name), file.problem))
    return changes


def _check(store: Store, update: Update, listing: Listing, changes: Changes) -> None:
    source = update.source
    if listing.present > limits.INDEX_IMAGES:
        raise UserError(f"{source} has more images than the limit of {limits.INDEX_IMAGES:,}. Index it in parts.")
    if not listing.present and source.is_file():
        raise nothing_found(source, bool(update.detection), changes.passed_over)
    if not update.new_model:
        check_model(store, update.record)
    check_detection(store, update.detection.record() if update.detection else None)


def _compare(store: Store, listing: Listing, root: Path, within: bytes) -> None:
    erasures = Erasures(store.erasures())

    def digest_of(name: bytes) -> int | None:
        with suppress(OSError):
            if not erasures.has_path(name) and not erasures.has_folder_of(name):
                bar.update()
                return file_digest(root / os.fsdecode(name))
        return None

    with progress(None, "Recognising files") as bar:
        listing.compare(store.files(within), digest_of)


def _refuse_to_lose_most(root: Path, store: Store, listing: Listing) -> None:
    missing = sum(not (root / os.fsdecode(name)).exists() for part in listing.lost() for name in part)
    items = missing * store.count() / max(listing.known, 1)  # roughly, since one video holds many
    if missing and (not listing.present or (max(missing, items) >= MANY_IMAGES and missing > listing.known / 2)):
        raise UserError(
            f"{missing:,} of the {listing.known:,} indexed images are no longer in {root}, so the index was left as "
            "it is. Check that the drive is mounted. If they are really gone, add --drop_missing."
        )


def _describe(store: Store, update: Update, root: Path) -> None:
    """Notes where the images and the model are now, and makes sure that the index has its own copy of the model."""
    earlier, record, own = store.about(), update.record, store.own_model()
    clocks, detection = earlier.clocks.updated(update.clocks), update.about().detection
    applied = earlier.clocks_applied and clocks == earlier.clocks
    about = replace(earlier, images=str(root), detection=detection, clocks=clocks, clocks_applied=applied)
    is_own = own and record.origin == {"model_path": str(own.resolve())}
    if earlier.model.is_same_as(record) and not is_own:
        if (save := saver(update.model, record)) and (not own or record.origin != earlier.model.origin):
            store.keep_model(save)
        about = replace(about, model=record)
    store.describe(about)


def _drop(store: Store, listing: Listing, changes: Changes) -> None:
    changes.dropped, has_dropped = listing.count_gone(), False
    for names in listing.lost():
        store.erase(names)
        has_dropped = True
    if has_dropped:
        try:
            store.scrub()
        except StoreError as error:  # a backup must not stop the indexing
            changes.unreadable.append(f"{str(error).rstrip('.')}. A later update will remove their traces.")


def _follow_moves(store: Store, listing: Listing) -> None:
    """A file that has the bytes of an indexed one takes over its sightings, with their numbers."""
    about, erasures, misread = store.about(), Erasures(store.erasures()), list[bytes]()
    needs_scrub = False  # an earlier release may have left traces, too
    for moves in listing.moves():
        records, renamed = {}, []
        for file in progress(store.files_named(moves), "Reading the files' times"):
            found, content = moves[file.name]
            records[file.name] = _moved(about, file, found, content)
            needs_scrub |= file.stamp is None
            misread += [found.name] if file.stamp is None and _was_misread(about, found) else []
            signs = erasures.by_digest.get(digest(file.name), []) if found.name != file.name else []
            renamed += [replace(one, name=digest(found.name)) for one in signs if not one.whole_file]
        if renamed:  # whoever was forgotten in a file is then also expected under its new name
            store.erase((), erasures=renamed)
            needs_scrub = True
        store.replace_files(records)
    for name in misread:
        store.erase([name])
        listing.read_again(name)
    if needs_scrub:
        store.scrub()


def _moved(about: About, earlier: File, found: FoundFile, content: int) -> File:
    file = _timed(about, replace(earlier, **found._asdict(), digest=content))
    if file.time_source == GUESS != earlier.time_source and found.name != earlier.name:  # the old name had its time
        return replace(file, taken=earlier.taken, time_source=earlier.time_source)
    return file


def _was_misread(about: About, found: FoundFile) -> bool:
    """Earlier releases did not see every video as a player shows it."""
    with suppress(UnreadableVideo):
        if is_video((path := Path(about.images, os.fsdecode(found.name))).name):
            with Video(path) as video:
                return not video.is_only_turned()
    return False


def _timed(about: About, file: File) -> File:
    """The record with its time read again. That needs only the file's header."""
    root, name = Path(about.images), os.fsdecode(file.name)
    try:
        if is_video(name):
            with Video(root / name) as video:
                taken, source = about.clocks.taken(root, name, video, file.length or video.duration or 0)
        else:
            taken, source = about.clocks.taken(root, name)
    except (OSError, UnreadableVideo):
        return file
    return replace(file, taken=taken, time_source=source)


def _apply_clocks(store: Store) -> None:
    if not (about := store.about()).clocks_applied:
        files = iter(progress(store.files(), "Reading the files' times"))
        while part := list(islice(files, AT_ONCE)):
            store.replace_files({file.name: _timed(about, file) for file in part})
        store.describe(replace(about, clocks_applied=True))
