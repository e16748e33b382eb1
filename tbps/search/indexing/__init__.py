"""What `tbps index` does: it opens an index with its model and its detector, and updates it once or again and again."""

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from tbps.footage.clocks import Clocks
from tbps.footage.detection import Detection, DetectionRecord, Detector, check_detection_flags
from tbps.footage.detectors import load_detection
from tbps.footage.files import check_has_files, check_source
from tbps.inference.encoder import BaseEncoder
from tbps.search.indexing.adding import Changes
from tbps.search.indexing.models import IndexModel
from tbps.search.indexing.updating import Update, check_detection, root_of
from tbps.search.records import IndexInfo
from tbps.search.stores import create_store, store_to_update
from tbps.settings import Flags
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError
from tbps.utils.logs import stop_heartbeat

log = logging.getLogger(__name__)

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

    def update(self) -> Changes:
        """Brings the index up to date."""
        return self.prepare().run()

    def watch(self, on_changes: Callable[[Changes], object]) -> NoReturn:
        """Keeps it up to date until the process is stopped. Only an error in the first update ends it."""
        update = self.prepare(may_be_empty=True)
        changes = update.run()
        stop_heartbeat()
        log.info("Watching %s. Ctrl+C stops", self.source)
        previous: set[str] = set()  # the messages of the update before
        told: set[str] = set()
        took = 0.0
        while True:
            if changes.encoded or changes.dropped:
                on_changes(changes)
            # A file that is still being written often looks damaged, so a message has to come twice.
            lasting = previous & set(changes.messages())
            for message in sorted(lasting - told):
                log.warning("%s", message)
            told = lasting
            previous = set(changes.messages())
            time.sleep(min(max(took, PAUSE_SECONDS[0]), PAUSE_SECONDS[1]))
            started = time.monotonic()
            try:
                check_source(self.source)
                if not update.store.info().model.is_same_as(update.model.record):  # by another command's --new_model
                    update = replace(update, model=update.model.replaced_by_own(update.store), new_model=False)
                changes = update.run()
            except (UserError, OSError) as error:  # a drive may come back, and a full disk may be cleared
                changes = Changes(unreadable=[f"{error} Trying again."])
            took = time.monotonic() - started

    def prepare(self, *, may_be_empty: bool = False) -> Update:
        """Checks the flags, then opens the models, which takes a while, and makes the index if there is none."""
        check_detection_flags(self.fps, self.detection_threshold)
        check_source(self.source)
        store = store_to_update(self.out, self.source)
        recorded = store.info().detection if store else None
        flags = {"detection_threshold": self.detection_threshold, "fps": self.fps}
        given = {name: value for name, value in flags.items() if value is not None}
        detect = self.detect or bool(recorded)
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
        elif not may_be_empty:
            check_has_files(self.source, detect)

        detection = self._detection(recorded) if detect else None
        model = IndexModel(self.model, store, self.settings, anew=self.new_model)
        check_source(self.source)  # its drive may have gone meanwhile
        if not store:
            info = IndexInfo(str(root), model.record, detection.record() if detection else None)
            store = create_store(self.out, self.source, info)
        return Update(store, self.source, model, detection, self.clocks, self.drop_missing, self.new_model)

    def _detection(self, recorded: DetectionRecord | None) -> Detection:
        """Opens the detector. The other flags have been checked against what the index has `recorded`."""
        if not recorded:
            return load_detection(self.detector, self.detection_threshold, self.fps, self.settings)
        is_named = isinstance(self.detector, str | os.PathLike)
        names = [str(self.detector), str(Path(str(self.detector)).resolve())] if is_named else []
        if self.detector is None or recorded["detector"] in names:
            return Detection(_LazyDetector(recorded, self.settings), recorded["fps"], "is_an_object" in recorded)
        return load_detection(self.detector, recorded["detection_threshold"], recorded["fps"], self.settings)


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
