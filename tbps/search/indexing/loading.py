"""An index's model and detector. Where the index says which they are, they are loaded only once a file needs them."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from tbps.footage.detection import Detection, Detector
from tbps.footage.detectors.loading import load_detection
from tbps.inference.loading import load_for_update, load_model
from tbps.inference.protocol import Embedder, ModelRecord
from tbps.search.indexing.models import check_model
from tbps.search.stores.store import Store
from tbps.settings import overlay, validate
from tbps.settings.keywords import ModelKeywords
from tbps.utils.aliases import Plain
from tbps.utils.directory import PathLike
from tbps.utils.downloads import split_revision
from tbps.utils.errors import UserError

LEAVE_FEATURES_ALONE = ("device", "gpus", "batch_size", "micro_batch_size", "num_workers", "plugin")


class IndexModel:
    """`anew`, the model need not be the one that the store was made with."""

    def __init__(self, given: Embedder | None, store: Store | None, settings: ModelKeywords, *, anew: bool) -> None:
        self.loaded, self._store, self._settings = given, store, settings
        if not given and store and not anew and _is_recorded(store, settings):
            self.record: ModelRecord = store.about().model
            return
        if not given and store:
            given = load_for_update(store.about().model, store.own_model(), settings, anew=anew)
        self.loaded = given or load_model(**settings)
        self.record = self.loaded.record()

    def of_the_store(self, store: Store) -> "IndexModel":
        """Whichever model the store has now, on the same device."""
        kept = {name: value for name, value in self._settings.items() if name in LEAVE_FEATURES_ALONE}
        return IndexModel(None, store, cast(ModelKeywords, kept), anew=False)

    def get(self) -> Embedder:
        """The model."""
        if not self.loaded:
            assert self._store
            own = self._settings | {"model_path": "", "backbone": ""}
            model = load_for_update(self.record, self._store.own_model(), own, anew=False)
            check_model(self._store, model.record())
            self.loaded = model
        return self.loaded


def _is_recorded(store: Store, settings: ModelKeywords) -> bool:
    """Whether the flags just repeat what the index was made with, and it can open that model by itself."""
    record, own = store.about().model, store.own_model()
    origin = next(iter(record.origin.values()), "")
    is_on_hub = bool(origin) and not Path(origin).is_absolute()
    if not record.tokenizer or not (own or is_on_hub):  # an earlier release made it
        return False
    others = settings.keys() - {"model_path", "backbone", *LEAVE_FEATURES_ALONE}
    stated = validate(overlay({}, {name: x for name, x in settings.items() if name in others and x is not None}))
    if any(
        value != record.settings.get(name) for name, value in stated.model_dump(mode="json", include=others).items()
    ):
        return False
    if not (named := str(settings.get("model_path") or settings.get("backbone") or "")):
        return True
    if is_on_hub:
        return named in (origin, split_revision(origin)[0])
    files = [Path(origin), *Path(origin).glob("*")]
    is_there = Path(origin).exists() and Path(named).resolve() in (Path(origin), Path(origin).parent.parent)
    return bool(is_there and own and all(file.stat().st_ctime_ns < own.stat().st_mtime_ns for file in files))


class _RecordedDetector:
    """See `Detector`."""

    def __init__(self, recorded: Plain, settings: ModelKeywords) -> None:
        self.name, self.threshold = recorded["detector"], recorded["detection_threshold"]
        self._is_an_object, self._settings = recorded.get("is_an_object", False), settings

    @cached_property
    def _detector(self) -> Detector:
        if self._is_an_object:
            raise UserError(
                f"The index was made in Python, with a detector of your own called {self.name!r}. "
                "To add to it, give that object to Index.build as `detector`."
            )
        return load_detection(self.name, self.threshold, None, self._settings).detector

    @property
    def batch_size(self) -> int:
        return self._detector.batch_size

    @property
    def largest_side(self) -> float:
        return getattr(self._detector, "largest_side", np.inf)

    def detect(self, pictures: Sequence[Image.Image]) -> list[np.ndarray]:
        return self._detector.detect(pictures)


def detection_for(
    detector: Detector | PathLike | None, recorded: Plain, given: Plain, settings: ModelKeywords
) -> Detection:
    """From the flag `--detector`, the index's record if there is one, and the other flags that were `given`."""
    named = [str(detector), str(Path(detector).resolve())] if isinstance(detector, str | os.PathLike) else []
    if recorded and (detector is None or recorded["detector"] in named):
        return Detection(_RecordedDetector(recorded, settings), recorded["fps"], recorded.get("is_an_object", False))
    chosen = recorded | given
    return load_detection(detector, chosen.get("detection_threshold"), chosen.get("fps"), settings)
