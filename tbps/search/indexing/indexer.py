"""Makes or updates one index, once or again and again."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from tbps.footage.clocks import Clocks
from tbps.footage.detection import Detector, check_detection_flags
from tbps.footage.files import check_has_files, check_source
from tbps.inference.protocol import Embedder
from tbps.search.indexing.adding import Changes
from tbps.search.indexing.loading import IndexModel, detection_for
from tbps.search.indexing.models import phrases_of
from tbps.search.indexing.updating import Update, check_detection, root_of, update_index
from tbps.search.stores.opening import create_store, store_to_update
from tbps.settings.keywords import ModelKeywords
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)

PAUSE_SECONDS = (2, 10)  # between two looks at a watched folder. A slow look earns the longer one


@dataclass
class Indexer:
    """The fields are the flags of `tbps index`. An index that exists supplies its own model and detector."""

    source: Path
    out: PathLike  # a folder, or a database's URL
    model: Embedder | None = None  # after an update, the one that it had to load, if any
    drop_missing: bool = False
    new_model: bool = False
    detect: bool = False
    detector: Detector | PathLike | None = None
    detection_threshold: float | None = None
    fps: float | None = None
    clocks: Clocks = field(default_factory=Clocks)
    settings: ModelKeywords = field(default_factory=lambda: ModelKeywords())

    def update(self) -> Changes:
        """Brings the index up to date."""
        return self._prepare(may_be_empty=False)()

    def watch(self, on_changes: Callable[[Changes], object]) -> NoReturn:
        """Keeps it up to date until the process is stopped. Only an error in the first update ends it."""
        update, told, latest = self._prepare(may_be_empty=True), set[str](), set[str]()
        changes = update()
        log.info("Watching %s. Ctrl+C stops", self.source)
        took = 0.0
        while True:
            if changes.encoded or changes.dropped:
                on_changes(changes)
            # A file that is still being written often looks damaged, so a message has to come twice.
            latest, lasting = set(changes.messages()), latest & set(changes.messages())
            for message in sorted(lasting - told):
                log.warning("%s", message)
            told = lasting
            time.sleep(min(max(took, PAUSE_SECONDS[0]), PAUSE_SECONDS[1]))
            started = time.monotonic()
            try:
                changes = update()
            except (UserError, OSError) as error:  # a drive may come back, and a full disk may be cleared
                changes = Changes(unreadable=[f"{error} Trying again."])
            took = time.monotonic() - started

    def _prepare(self, *, may_be_empty: bool) -> Callable[[], Changes]:
        """Checks the flags first, since the models take a while to load."""
        source, out = self.source, self.out
        check_detection_flags(self.fps, self.detection_threshold)
        check_source(source)
        store = store_to_update(out, source)
        recorded = (store and store.about().detection) or {}
        given = {name: value for name in ("detection_threshold", "fps") if (value := getattr(self, name)) is not None}
        detect = self.detect or bool(recorded)
        if (given or self.detector) and not detect:
            raise UserError(f"--{next(iter(given), 'detector')} is for finding people in footage. Add --detect.")
        if self.new_model and not (store and source.is_dir()):
            raise UserError(
                "--new_model encodes a whole index again. Give its folder of images, and the index as --out."
            )
        self.clocks.check_cameras(root_of(source, store))
        if store:
            check_detection(store, given if detect else None)
        elif not may_be_empty:
            check_has_files(source, detect)
        detection = detection_for(self.detector, recorded, given, self.settings) if detect else None
        model = IndexModel(self.model, store, self.settings, anew=self.new_model)
        update = Update(source, model.get, model.record, detection, self.clocks, self.drop_missing, self.new_model)
        opened = store or create_store(out, source, update.about())

        has_run = False

        def run() -> Changes:
            nonlocal model, update, has_run
            check_source(source)  # its drive may have gone since
            if has_run and not opened.about().model.is_same_as(model.record):  # by another command's --new_model
                model = model.of_the_store(opened)
                update = replace(update, model=model.get, record=model.record, new_model=False)
            changes, has_run = update_index(opened, update), True
            if model.loaded and not detection:  # beside a detector, the text tower would take too much memory
                phrases_of(model.loaded, model.record)  # now, so that the first search does not have to wait for them
            self.model = model.loaded
            return changes

        return run
