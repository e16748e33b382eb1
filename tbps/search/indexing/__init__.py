"""What `tbps index` does: it opens an index with its model and its detector, and updates it once or again and again."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from tbps.footage.clocks import Clocks
from tbps.footage.detection import Detection, DetectionRecord, Detector, check_detection_flags
from tbps.footage.detectors import load_detection
from tbps.footage.files import changed_paths, check_has_files, check_source, is_mostly_videos
from tbps.inference.encoder import BaseEncoder
from tbps.search.indexing.adding import Changes
from tbps.search.indexing.models import IndexModel
from tbps.search.indexing.updating import Update, check_detection, root_of
from tbps.search.records import IndexInfo
from tbps.search.stores import create_store, store_to_update
from tbps.search.stores.store import FILES_AT_ONCE, StoreError
from tbps.settings import Flags
from tbps.utils import PathLike, UserError, log, stop_heartbeat

PAUSE_SECONDS = (2, 10)  # between two looks at a watched folder. A slow look earns the longer one


@dataclass(frozen=True)
class Indexer:
    """Makes or updates an index. The fields are the flags. An index that exists supplies its model and detector."""

    source: Path
    out: PathLike  # a folder, or a database's URL
    model: BaseEncoder | None = None
    drop_missing: bool = False
    new_model: bool = False
    detect: bool = False
    detector: Detector | PathLike | None = None
    detection_threshold: float | None = None
    fps: float | None = None
    clocks: Clocks = field(default_factory=Clocks)
    settings: Flags = field(default_factory=dict)

    def watch(self, on_changes: Callable[[Changes], object]) -> None:
        """Keeps it up to date until the process is stopped."""
        previous: set[str] = set()  # the messages of the update before
        told: set[str] = set()
        for changes in _updates(self.prepare(is_watching=True)):
            if changes.encoded or changes.dropped:
                on_changes(changes)
            # A file that is still being written often looks damaged, so such a message has to come twice.
            lasting = set(changes.messages()) - (set(changes.unreadable) - previous)
            for message in sorted(lasting - told):
                log.warning("%s", message)
            told = lasting
            previous = set(changes.messages())

    def prepare(self, *, is_watching: bool = False) -> Update:
        """Checks the flags, then opens the models, which takes a while, and makes the index if there is none."""
        check_detection_flags(self.fps, self.detection_threshold)
        check_source(self.source)
        store = store_to_update(self.out, self.source)
        recorded = store.info().detection if store else None
        flags = {"detection_threshold": self.detection_threshold, "fps": self.fps}
        given = {name: value for name, value in flags.items() if value is not None}
        detect = self.detect or bool(recorded) or (not store and is_mostly_videos(self.source))
        if (given or self.detector) and not detect:
            raise UserError(f"--{next(iter(given), 'detector')} is for finding people in footage. Add --detect.")
        if self.new_model and not (store and self.source.is_dir()):
            raise UserError(
                "--new_model encodes a whole index again. Give its folder of images, and the index as --out."
            )
        root = root_of(self.source, store)
        self.clocks.check_cameras(root)
        if store:
            check_detection(store, given if detect else None)
        if not is_watching and (not store or self.source.is_file()):
            check_has_files(self.source, detect)

        detection = self._detection(recorded) if detect else None
        model = IndexModel(self.model, store, self.settings, anew=self.new_model)
        check_source(self.source)  # its drive may have gone meanwhile
        if not store:
            info = IndexInfo(str(root), model.record, detection.record() if detection else None)
            store = create_store(self.out, self.source, info)
        return Update(store, self.source, model, detection, self.clocks, self.drop_missing, self.new_model, is_watching)

    def _detection(self, recorded: DetectionRecord | None) -> Detection:
        """Opens the detector. The other flags have been checked against what the index has `recorded`."""
        if not recorded:
            return load_detection(self.detector, self.detection_threshold, self.fps, self.settings)
        is_named = isinstance(self.detector, str | os.PathLike)
        names = [str(self.detector), str(Path(str(self.detector)).resolve())] if is_named else []
        if self.detector is None or recorded["detector"] in names:
            return Detection(_LazyDetector(recorded, self.settings), recorded["fps"], "is_an_object" in recorded)
        return load_detection(self.detector, recorded["detection_threshold"], recorded["fps"], self.settings)


def _updates(update: Update) -> Iterator[Changes]:
    """Looks at the folder again and again, and updates just the files that have changed.

    After an error, after another command has changed the rules, and every ten minutes, it updates them all.
    """
    log.info("Watching %s. Ctrl+C stops", update.source)
    looks = changed_paths(update.source.resolve())
    again: set[Path] = set()  # the files that were read last time. A second look tells whether they are damaged
    basis = None  # the index's info and the time, at the last update of all files
    is_first = True
    while True:
        started = time.monotonic()
        try:
            check_source(update.source)
            info = update.store.info()
            if not is_first and not info.model.is_same_as(update.model.record):  # by another command's --new_model
                update = replace(update, model=update.model.replaced_by_own(update.store), new_model=False)
            changed = set(map(Path, next(looks)))
            is_due = basis != (info, started // 600)
            basis = (info, started // 600)
            if (paths := changed | again) or is_due:
                yield (changes := update.run(() if is_due or len(paths) > FILES_AT_ONCE else paths))
                update = replace(update, clocks=Clocks())  # the index has them now, and another command may mend them
                again = changed if changes.encoded or changes.unreadable else set()
        except (UserError, OSError) as error:  # a drive may come back, and a full disk may be cleared
            if is_first and not isinstance(error, StoreError | OSError):  # such as another model than the index's
                raise
            basis = None
            yield Changes(unreadable=[f"{error} Trying again."])
        is_first = False
        stop_heartbeat()
        time.sleep(min(max(time.monotonic() - started, PAUSE_SECONDS[0]), PAUSE_SECONDS[1]))


class _LazyDetector:
    """Stands for the `Detector` that an index has recorded, which is loaded only once a file needs it."""

    def __init__(self, recorded: DetectionRecord, settings: Flags) -> None:
        self.name = recorded["detector"]
        self.threshold = recorded["detection_threshold"]
        self._is_an_object = "is_an_object" in recorded
        self._load = cache(lambda: load_detection(self.name, self.threshold, None, settings).detector)

    def __getattr__(self, member: str) -> Any:
        if self._is_an_object:
            raise UserError(
                f"The index was made in Python, with a detector of your own called {self.name!r}. "
                "To add to it, give that object to Index.build as `detector`."
            )
        return getattr(self._load(), member)
