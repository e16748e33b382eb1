"""Brings an index up to date with a folder: compares their files, and drops, follows or adds those that differ."""

import json
import os
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from tbps.footage.clocks import GUESS, Clocks
from tbps.footage.detection import Detection
from tbps.footage.files import FoundFile, find_files
from tbps.footage.names import DATE_FOLDER
from tbps.footage.tracks import FrameRef
from tbps.footage.video import Video, damage_message, has_frames, is_video
from tbps.search.indexing.adding import Adder, Changes, StartAgain
from tbps.search.indexing.erasures import Erasures, erased_endings
from tbps.search.indexing.models import IndexModel, change_model, check_model, prompts_of
from tbps.search.records import CLOCK_RULES, LAST_STABLE, File, IndexInfo
from tbps.search.stores import legacy
from tbps.search.stores.store import FILES_AT_ONCE, Store, StoreAway, StoreError
from tbps.utils import UnreadableVideo, UserError, file_digest, limits, log, progress, refusing

MANY_LOST = 50  # losing more than half of an index, and at least this many items, looks like an accident
RETRY_SECONDS = (1, 2, 4, 8, 16)  # the pauses in which a database can restart


@dataclass(frozen=True)
class Update:
    """What `tbps index` is asked to do, with the store and the models that do it."""

    store: Store
    source: Path  # a folder, or one file
    model: IndexModel
    detection: Detection | None  # without it, each picture is a crop
    clocks: Clocks
    drop_missing: bool  # go on even if most of the indexed files are gone, as when a drive is not mounted
    new_model: bool
    is_watching: bool = False

    def run(self, paths: Collection[Path] = ()) -> Changes:
        """Drops the files that are gone, follows those that have moved, and adds the others.

        If only certain `paths` can have changed, it looks at no others.
        """
        changes = Changes(people=0 if self.detection else None)
        pauses = list(RETRY_SECONDS)
        while True:
            try:
                with suppress(StartAgain):
                    return self._try(paths, changes)
            except StoreAway:
                if not pauses:
                    raise
                time.sleep(pauses.pop(0))
            changes = replace(changes, unreadable=[], passed_over=Counter())

    def _try(self, paths: Collection[Path], changes: Changes) -> Changes:
        store = self.store
        root = root_of(self.source, store)
        paths = paths if self.source.is_dir() else [self.source.parent.resolve() / self.source.name]
        notes = (changes.passed_over, changes.unreadable)
        found = (file for path in paths or [root] for file in find_files(path, root, bool(self.detection), *notes))
        # The listing comes before the lock, since a slow drive must not hold up `forget` or another update.
        with _listed(progress(found, "Finding files")) as listing, store.changing():
            self._check(listing)
            if lost := store.repair():
                log.warning("The features of %d files were missing from %s, so those are encoded again", lost, store)
            _compare(store, listing, root, paths)
            if self.source.is_dir() and not self.drop_missing:
                self._keep_missing_drives(listing, root, changes)
            self._set_info(root)
            grown = store.files_named(listing.lost_but_named("p.size > k.size"))
            listing.keep([file.name for file in grown if _reopen(store, file)])
            _clear_unread(store, listing)
            _drop(store, listing, changes)
            _follow_moves(store, listing)
            _apply_clocks(store, self.clocks)
            if not store.info().model.is_same_as(self.model.record):
                change_model(store, self.model, changes)
            self._add(listing, changes)
        for file in store.files_where("problem != '' ORDER BY name"):
            if file.is_held_back:
                changes.held_back[root / os.fsdecode(file.name)] = file.problem
            else:
                changes.unreadable.append(damage_message(root / os.fsdecode(file.name), file.problem))
        if self.model.loaded and not self.detection:  # beside a detector, the text tower would take too much memory
            prompts_of(self.model.loaded, self.model.record)  # now, so that the first search need not wait for them
        return changes

    def _check(self, listing: "Listing") -> None:
        """Refuses too many files, and another model or detector than the index's."""
        if listing.present > limits.INDEX_IMAGES:
            limit = f"{limits.INDEX_IMAGES:,}"
            raise UserError(f"{self.source} has more images than the limit of {limit}. Index it in parts.")
        if not self.new_model:
            check_model(self.store, self.model.record)
        check_detection(self.store, self.detection and self.detection.record())

    def _keep_missing_drives(self, listing: "Listing", root: Path, changes: Changes) -> None:
        """Keeps what the whole folder or one camera's has lost, if that is most of its files or all of them."""
        gone = defaultdict[bytes, list[bytes]](list)
        for name in listing.gone():
            top, slash, _ = name.partition(b"/")  # a dated one is no camera's, and recorders delete it as a whole
            for folder in (b"", top) if slash and not DATE_FOLDER.match(os.fsdecode(top)) else (b"",):
                gone[folder].append(name)
        items_each = self.store.count() / self.store.count_files(b"") if gone else 0  # one video holds many
        for folder, names in gone.items():
            path = root / os.fsdecode(folder)
            known = self.store.count_files(folder)
            is_drive = not folder or self.detection or self.is_watching  # someone may delete a folder of a few crops
            is_empty = is_drive and not any(find_files(path, root, bool(self.detection), Counter(), []))
            if is_empty or (len(names) * max(items_each, 1) >= MANY_LOST and len(names) > known / 2):
                message = (
                    f"{len(names):,} of the {known:,} indexed files are no longer in {path}, but stay in the index. "
                    "Check that the drive is mounted. If they are really gone, index once with --drop_missing."
                )
                # Encoding the index with a new model would drop them too.
                if (not folder and not self.is_watching) or not self.store.info().model.is_same_as(self.model.record):
                    raise UserError(message)
                changes.unreadable.append(message)
                listing.keep(names)

    def _set_info(self, root: Path) -> None:
        """Notes where the images and the model are now, and sees to it that the index has its copy of the model."""
        earlier = self.store.info()
        info = replace(earlier, images=str(root), detection=self.detection.record() if self.detection else None)
        copy = self.store.own_model()
        is_the_copy = copy and self.model.record.origin == {"model_path": str(copy.resolve())}
        record = replace(self.model.record, origin=earlier.model.origin) if is_the_copy else self.model.record
        if not earlier.model.is_same_as(record):  # another model is left to `change_model`
            self.store.set_info(info)
        else:
            needs_copy = not copy or record.origin != earlier.model.origin
            self.store.set_info(replace(info, model=record), self.model.saver() if needs_copy else None)

    def _add(self, listing: "Listing", changes: Changes) -> None:
        to_do = sum(map(len, listing.to_do()))
        changes.unchanged = max(listing.present - to_do - changes.encoded, 0)  # an earlier try may have added some
        with progress(None, "Indexing", unit="files", total=to_do) as bar:
            adder = Adder(self.store, self.model.get, changes, bar.update)
            for files in listing.to_do():
                adder.add(files, self.detection)


def root_of(source: Path, store: Store | None) -> Path:
    """Gives the folder that the index's names start from. One file may lie anywhere below it."""
    folder = (source if source.is_dir() else source.parent).resolve()
    if store is None:
        return folder
    earlier = Path(store.info().images)
    if source.is_file() and folder.is_relative_to(earlier):
        return earlier
    if source.is_file() or (earlier.is_dir() and not earlier.samefile(folder)):
        fix = "If the images have moved, remove that folder first. Otherwise choose another --out"
        raise UserError(f"{store} is the index of {earlier}, not of {source}. {fix}.")
    return folder


def check_detection(store: Store, asked: Mapping[str, object] | None) -> None:
    """Refuses to mix crops with footage in one index, or two ways of finding people. For crops, `asked` is None."""
    recorded = store.info().detection
    fix = "or choose another --out"
    if asked is not None and not recorded:
        raise UserError(f"{store} is an index of crops. Drop --detect, {fix}.")
    if recorded and asked is None:
        raise UserError(f"{store} is an index of footage. Add --detect, {fix}.")
    for name, value in (asked or {}).items():
        own = recorded and recorded.get(name)
        has_moved = name == "detector" and Path(str(own)).is_absolute() and not Path(str(own)).exists()
        if value != own and not has_moved and name != "is_an_object":
            raise UserError(f"{store} was made with --{name} {own}. Drop that flag, {fix}.")


def _compare(store: Store, listing: "Listing", root: Path, paths: Collection[Path]) -> None:
    """Compares the listing with the index. No file can be followed to a path that has been forgotten."""
    known = Erasures(store.erasures())

    def digest_of(name: bytes) -> int | None:
        with suppress(OSError):
            if not known.has_file(name) and not known.has_folder_of(name):
                bar.update()
                return file_digest(root / os.fsdecode(name))
        return None

    names = [os.fsencode(path.relative_to(root).as_posix()) for path in paths]
    with progress(None, "Recognising files") as bar:
        listing.compare(store.files_named(names) if names else store.files(), digest_of)
    # Another update may have added files since the listing was made. (pathlib's test fails on a drive that has gone.)
    listing.keep([name for name in listing.gone() if os.path.isfile(root / os.fsdecode(name))])  # noqa: PTH113


def _reopen(store: Store, file: File) -> bool:
    """Makes a video unfinished again, if the longer file of its name is the same recording, and says whether it is."""
    if not file.progress:
        return False
    state = json.loads(file.progress)
    kept = state.pop(LAST_STABLE, None)
    matches = store.sightings_in([file.name])
    cut_off = {match.number for match in matches if kept is not None and match.number > kept}
    refs = [match.sighting.frame_ref for match in matches if match.number not in cut_off and match.sighting.frame_ref]
    if not has_frames(store.info().path_of(file.name), [*refs[-1:], FrameRef(*state["last"])]):
        return False
    store.replace_files({file.name: replace(file, progress=json.dumps(state), ending=None, problem="")}, cut_off)
    return True


def _clear_unread(store: Store, listing: "Listing") -> None:
    """Removes the sightings of the `_unread` files. Their records, which hold their age, stay for now."""
    if names := listing.lost_but_named("p.size = k.size AND k.stamp = 0 AND k.digest = 0"):
        records = {file.name: replace(file, ending=None) for file in store.files_named(names)}
        store.replace_files(records, [match.number for match in store.sightings_in(names)])
        listing.keep(names)


def _drop(store: Store, listing: "Listing", changes: Changes) -> None:
    changes.dropped += len(listing.gone())
    for names in listing.lost():
        store.erase(names, erasures=erased_endings(store.files_named(names)))
    if any(listing.lost()):
        try:
            store.scrub(quickly=True)
        except StoreError as error:  # a backup must not stop the indexing
            changes.unreadable.append(f"{str(error).rstrip('.')}. A later update will remove their traces.")


def _follow_moves(store: Store, listing: "Listing") -> None:
    """Lets each file that has the bytes of an indexed one take over its sightings, with their numbers."""
    info = store.info()
    known = Erasures(store.erasures())
    needs_scrub = False
    for moves in listing.moves():
        records = {}
        erasures = []
        for file in progress(store.files_named(moves), "Reading the files' times"):
            found, content = moves[file.name]
            records[file.name] = _moved(info, file, found, content)
            erasures += known.after_renaming(file.name, found.name)
            needs_scrub |= bool(erasures) or file.stamp is None or not records[file.name].digest
        if erasures:
            store.erase((), erasures=erasures)
        store.replace_files(records)
    if needs_scrub:  # formats 1 and 2, which have no stamps, may have left traces too
        store.scrub()
        raise StartAgain


def _moved(info: IndexInfo, earlier: File, found: FoundFile, content: int) -> File:
    """Gives the record of a file under its new name."""
    file = _timed(info, replace(earlier, **found._asdict(), digest=content), info.clocks)
    if file.time_source == GUESS != earlier.time_source and found.name != earlier.name:  # the old name had its time
        file = replace(file, taken=earlier.taken, time_source=earlier.time_source)
    return _unread(file) if earlier.stamp is None and legacy.was_misread(info.path_of(file.name)) else file


def _unread(file: File) -> File:
    """Gives a record that no file matches, so that an update adds the file afresh."""
    return replace(file, stamp=0, digest=0, progress=None)


def _timed(info: IndexInfo, file: File, clocks: Clocks) -> File:
    """Reads a file's time by these clocks, which needs only its header. Touching it does not make it younger."""
    name = os.fsdecode(file.name)
    try:
        with Video(info.path_of(file.name)) if is_video(name) else nullcontext() as video:
            length = (file.length or video.duration or 0) if video else 0
            taken, source = clocks.taken(Path(info.images), name, video, length)
            if source == GUESS and info.clocks_applied:
                touched_after = info.clocks.taken(Path(info.images), name, video, length).seconds - file.taken
                taken, source = (taken - touched_after, file.time_source) if touched_after > 0 else (taken, source)
    except (OSError, UnreadableVideo):
        return file
    is_mended = info.kept_from and file.taken < info.kept_from <= taken + length and taken > file.taken
    return replace(_unread(file) if is_mended else file, taken=taken, time_source=source)


def _apply_clocks(store: Store, given: Clocks) -> None:
    """Reads every file's time again, if these clocks are new to the index, or an earlier release has read it."""
    info = store.info()
    clocks = info.clocks.updated(given)
    pending = info if clocks == info.clocks else replace(info, clocks=clocks, clocks_applied=0)
    if pending.clocks_applied != CLOCK_RULES:
        files = iter(progress(store.files(), "Reading the files' times"))
        while part := list(islice(files, FILES_AT_ONCE)):
            records = {file.name: _timed(info, file, clocks) for file in part}
            store.set_info(pending)  # only now, since an interruption loses the earlier clocks
            store.replace_files(records)
        store.set_info(replace(pending, clocks_applied=CLOCK_RULES))
        raise StartAgain


@contextmanager
def _listed(present: Iterable[FoundFile]) -> Iterator["Listing"]:
    with (
        refusing("Cannot list the files", "Free some space for temporary files.", sqlite3.Error),
        closing(sqlite3.connect("")) as database,  # SQLite deletes it afterwards
    ):
        yield Listing(database, present)


class Listing:
    """Pairs a folder's files with an index's, in a temporary database, so that memory does not grow with their number.

    `present` has the folder's files. `was` is the name under which the index has the same bytes. Only a file whose
    record differs from the index's gets a `digest`. `known` has the index's files that are not paired yet, and in the
    end the lost ones.
    """

    FOUND = "name, size, modified, stamp"

    def __init__(self, database: sqlite3.Connection, present: Iterable[FoundFile]) -> None:
        self._run = database.execute
        by_name = "PRIMARY KEY (name)) WITHOUT ROWID"
        self._run(f"CREATE TABLE present ({self.FOUND}, digest, is_done, was, {by_name}")
        self._run(f"CREATE TABLE known ({self.FOUND}, digest, is_done, {by_name}")
        database.executemany(f"INSERT INTO present ({self.FOUND}) VALUES (?, ?, ?, ?)", present)
        self.present: int = self._run("SELECT count(*) FROM present").fetchone()[0]

    def _in_parts(self, query: str, size: int = FILES_AT_ONCE) -> Iterator[list[Any]]:
        return iter(partial(self._run(query).fetchmany, size), [])

    def compare(self, known: Iterable[File], digest_of: Callable[[bytes], int | None]) -> None:
        """Pairs the files by their records, or else by their bytes. `digest_of` gives None to prevent the latter."""
        for file in known:
            digest = 0 if file.is_held_back else file.digest  # it is looked at again when anything about it changes
            row = (file.name, file.size, file.modified, file.stamp, digest, not file.is_unfinished)
            self._run("INSERT INTO known VALUES (?, ?, ?, ?, ?, ?)", row)
        is_same = f"({self.FOUND}) = (present.name, present.size, present.modified, present.stamp)"
        self._run(f"UPDATE present SET (was, is_done) = (SELECT name, is_done FROM known WHERE {is_same})")
        self._run("DELETE FROM known WHERE name IN (SELECT was FROM present)")
        self._run("CREATE INDEX known_by_digest ON known (digest)")
        for (name,) in self._run("SELECT name FROM present WHERE was IS NULL AND size IN (SELECT size FROM known)"):
            self._run("UPDATE present SET digest = ? WHERE name = ?", (digest_of(name), name))
        # Format 1 kept no digests, so there the time has to do.
        self._pair("name = ?1 AND size = ?3 AND (digest = ?4 OR (digest IS NULL AND modified = ?2))")
        self._pair("digest = ?4 AND size = ?3")

    def _pair(self, condition: str) -> None:
        for file in self._run("SELECT name, modified, size, digest FROM present WHERE digest NOTNULL AND was IS NULL"):
            if same := self._run(f"SELECT name, is_done FROM known WHERE {condition}", file).fetchone():
                self._run("UPDATE present SET was = ?, is_done = ? WHERE name = ?", (*same, file[0]))
                self.keep([same[0]])

    def lost(self) -> Iterator[list[bytes]]:
        """Lists in parts the names in the index whose bytes are no longer in the folder."""
        return ([name for (name,) in part] for part in self._in_parts("SELECT name FROM known"))

    def lost_but_named(self, condition: str) -> list[bytes]:
        """Lists the `lost` names that a file still has, where `k` (known) and `p` (present) meet a condition."""
        query = f"SELECT name FROM known k JOIN present p USING (name) WHERE {condition} AND was IS NULL"
        return [name for (name,) in self._run(query)]

    def keep(self, names: list[bytes]) -> None:
        """Counts these names no longer among the `lost`."""
        for name in names:
            self._run("DELETE FROM known WHERE name = ?", [name])

    def gone(self) -> list[bytes]:
        """Lists those of the `lost` names that no file has any more."""
        return [name for (name,) in self._run("SELECT name FROM known WHERE name NOT IN (SELECT name FROM present)")]

    def moves(self) -> Iterator[dict[bytes, tuple[FoundFile, int]]]:
        """Lists in parts the files that were renamed, copied or touched, with their digests, by their indexed names."""
        moved = "FROM present WHERE was != name"
        is_chained = f"(was IN (SELECT name {moved}) OR name IN (SELECT was {moved}))"  # these have to be in one part
        query = f"SELECT was, {self.FOUND}, digest FROM present WHERE was NOTNULL AND digest NOTNULL"
        for condition, size in ((is_chained, self.present or 1), (f"NOT {is_chained}", FILES_AT_ONCE)):
            for part in self._in_parts(f"{query} AND {condition}", size):
                yield {was: (FoundFile(*file), content) for was, *file, content in part}

    def to_do(self) -> Iterator[list[FoundFile]]:
        """Lists in parts the files that are new, changed or unfinished, in the order of their names."""
        for part in self._in_parts(f"SELECT {self.FOUND} FROM present WHERE is_done IS NOT 1 ORDER BY name"):
            yield [FoundFile(*row) for row in part]
