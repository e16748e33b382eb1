"""`tbps.Index`: an index together with its model."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tbps.detectors.loading import load_detection
from tbps.encoders.loading import load_model
from tbps.encoders.onnx import open_onnx
from tbps.encoders.protocol import Embedder
from tbps.errors import UserError
from tbps.export_format import DESCRIPTION, is_hub_id
from tbps.footage.detection import Detector, check_detection_flags
from tbps.footage.files import check_has_files
from tbps.search.encoding import Changes
from tbps.search.indexing import check_detection, check_folders, check_model, describe_passed_over, update_index
from tbps.search.searcher import Searcher
from tbps.search.store import Store
from tbps.settings import overlay, validate
from tbps.utils.directory import PathLike

log = logging.getLogger(__name__)


class Index(Searcher):
    """An index, ready to `search`. Its model is loaded from where the index recorded it, unless one is given.

    `model` is a path or the result of `load_model`. Other keywords, such as `device` and `plugin`, go to `load_model`.
    """

    def __init__(
        self,
        folder: PathLike,
        model: Embedder | PathLike | None = None,
        *,
        shortlist: int | None = None,
        **settings: Any,
    ) -> None:
        store, self._settings = Store(Path(folder)), settings
        if model is None or isinstance(model, str | os.PathLike):
            model = _recorded_model(store, model, settings)
        super().__init__(store, model, shortlist)

    def model_for(self, store: Store) -> Embedder:
        """If the index has been made anew with another model, that one is loaded."""
        with suppress(UserError):
            return super().model_for(store)
        check_model(store, model := _recorded_model(store, None, self._settings))
        return model

    @classmethod
    def build(cls, images: PathLike, folder: PathLike, model: Embedder | None = None, **options: Any) -> "Index":
        """Makes or updates the index `folder` of the files in `images`, and opens it.

        The keywords are the flags of `tbps index`, such as `detect=True`. `detector` may also be an object.
        """
        changes, model = build_index(Path(images), Path(folder), model, **options)
        for message in filter(None, [*changes.unreadable, describe_passed_over(changes)]):
            log.warning("%s", message)
        return cls(folder, model)


def build_index(
    source: Path,
    out: Path,
    model: Embedder | None = None,
    *,
    drop_missing: bool = False,
    detect: bool = False,
    detector: Detector | PathLike | None = None,
    detection_threshold: float | None = None,
    fps: float | None = None,
    **settings: Any,
) -> tuple[Changes, Embedder]:
    """What `tbps index` does. An index that exists supplies its own model, and its own way of finding people."""
    validate(overlay({}, settings))
    check_detection_flags(fps, detection_threshold)
    check_folders(source, out)
    store = Store(out) if Store.exists(out) else None
    recorded = (store and store.about.get("detection")) or {}
    given = {"detector": detector, "detection_threshold": detection_threshold, "fps": fps}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not detect and not recorded:
        raise UserError(f"--{next(iter(given))} is for finding people in footage. Add --detect.")
    detect = detect or bool(recorded)
    if store:  # now, since the models take a while to load
        check_detection(store, {name: given[name] for name in given.keys() - {"detector"}} if detect else None)
    else:
        check_has_files(source, detect)

    if model is None:
        named = settings.get("model_path") or settings.get("backbone")
        model = load_model(**settings) if named or not store else _recorded_model(store, None, settings)
    detection = None
    if detect:
        chosen: dict[str, Any] = recorded | given
        if store and not detector and Path(chosen["detector"]).is_absolute():  # it may have moved with the index
            chosen["detector"] = store.locate(chosen["detector"])
        detection = load_detection(
            chosen.get("detector"), chosen.get("detection_threshold"), chosen.get("fps"), settings
        )
    return update_index(source, out, model, drop_missing=drop_missing, detection=detection), model


def _recorded_model(store: Store, given: PathLike | None, settings: dict[str, Any]) -> Embedder:
    if not store.about["model"] and not given:
        raise UserError(f"{store.folder} was made with a model that had no file. Give that model with --model_path.")
    ((kind, recorded),) = (store.about["model"] or {"model_path": ""}).items()
    place = given or (store.locate(recorded) if Path(recorded).is_absolute() else recorded)
    if kind == "model_path" and not Path(place).exists() and not is_hub_id(str(place)):
        raise UserError(f"The index's model, {place}, is not there. Give its new place with --model_path.")
    # An ONNX export's own settings are fixed, and its fingerprint covers them.
    if (kind == "model_path" or Path(place).exists()) and (
        exported := open_onnx(place, {name: value for name, value in settings.items() if name != "lazily"})
    ):
        return exported
    settings = store.about["settings"] | settings
    if kind == "backbone" and not Path(place).is_file() and not Path(place, DESCRIPTION).is_file():
        return load_model(backbone=str(place), **settings)
    return load_model(place, **settings)
