"""`tbps.Index`: an index together with its model."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from tbps.detectors.loading import load_detection
from tbps.encoders.loading import load_for_update, load_model, load_recorded
from tbps.encoders.protocol import Embedder, Reranker
from tbps.encoders.reranking import OtherModel
from tbps.errors import UserError
from tbps.footage.clocks import Clocks, PerCamera
from tbps.footage.detection import Detector, check_detection_flags
from tbps.footage.files import check_has_files, check_source
from tbps.gallery.adding import Changes
from tbps.gallery.folder_store import FolderStore
from tbps.gallery.models import check_model, phrases_of
from tbps.gallery.searcher import Searcher
from tbps.gallery.store import Store
from tbps.gallery.updating import Update, check_detection, root_of, update_index
from tbps.settings.keywords import ModelKeywords
from tbps.settings.scopes import check_keywords
from tbps.utils.directory import PathLike

log = logging.getLogger(__name__)


class Index(Searcher):
    """An index, ready to `search`. It uses its own model, unless `model` is that one's path or is already loaded.

    `reranker` orders the best matches again. It is any other model, or has the members of `Reranker`. Other keywords,
    such as `device` and `plugin`, go to `load_model`. Opened `lazily`, its first answer comes sooner, but the model's
    file must not be changed while it is in use.
    """

    def __init__(
        self,
        folder: PathLike,
        model: Embedder | PathLike | None = None,
        *,
        reranker: Reranker | Embedder | None = None,
        lazily: bool = False,
        **settings: Unpack[ModelKeywords],
    ) -> None:
        store, shortlist = FolderStore(Path(folder)), settings.pop("shortlist", None)
        check_keywords("Index", settings)

        def open_model() -> Embedder:
            with suppress(UserError):  # the index may have been made anew with another
                return _checked_model(store, model, settings)
            return _checked_model(store, None, settings | {"model_path": "", "backbone": ""})

        second = reranker if reranker is None or isinstance(reranker, Reranker) else OtherModel(reranker)
        super().__init__(store, _checked_model(store, model, settings, lazily), open_model, second, shortlist)

    @classmethod
    def build(
        cls,
        images: PathLike,
        folder: PathLike,
        model: Embedder | None = None,
        *,
        drop_missing: bool = False,
        new_model: bool = False,
        detect: bool = False,
        detector: Detector | PathLike | None = None,
        detection_threshold: float | None = None,
        fps: float | None = None,
        time_zone: PerCamera | None = None,
        clock_offset: PerCamera | None = None,
        **settings: Unpack[ModelKeywords],
    ) -> "Index":
        """Makes or updates the index `folder` of the files in `images`, and opens it.

        The keywords are the flags of `tbps index`. `detector` may also be an object.
        """
        changes, model = build_index(
            Path(images),
            Path(folder),
            model,
            drop_missing=drop_missing,
            new_model=new_model,
            detect=detect,
            detector=detector,
            detection_threshold=detection_threshold,
            fps=fps,
            time_zone=time_zone,
            clock_offset=clock_offset,
            **settings,
        )
        for message in changes.messages():
            log.warning("%s", message)
        return cls(folder, model)


def build_index(
    source: Path,
    out: Path,
    model: Embedder | None = None,
    *,
    drop_missing: bool = False,
    new_model: bool = False,
    detect: bool = False,
    detector: Detector | PathLike | None = None,
    detection_threshold: float | None = None,
    fps: float | None = None,
    time_zone: PerCamera | None = None,
    clock_offset: PerCamera | None = None,
    **settings: Unpack[ModelKeywords],
) -> tuple[Changes, Embedder]:
    """What `tbps index` does. An index that exists supplies its own model, and its own way of finding people."""
    check_keywords("Index.build", settings)
    check_detection_flags(fps, detection_threshold)
    clocks = Clocks.parse(time_zone, clock_offset)
    check_source(source)
    FolderStore.check_place(out)
    store = FolderStore(out) if FolderStore.exists(out) else None
    recorded = (store and store.about().detection) or {}
    given = {"detection_threshold": detection_threshold, "fps": fps}
    given = {name: value for name, value in given.items() if value is not None}
    detect = detect or bool(recorded)
    if (given or detector) and not detect:
        raise UserError(f"--{next(iter(given), 'detector')} is for finding people in footage. Add --detect.")
    if new_model and not (store and source.is_dir()):
        raise UserError("--new_model encodes a whole index again. Give its folder of images, and the index as --out.")
    clocks.check_cameras(root_of(source, store))  # these checks come first, since the models take a while to load
    if store:
        check_detection(store, given if detect else None)
        model = model or load_for_update(store.about().model, store.own_model(), settings, anew=new_model)
    else:
        check_has_files(source, detect)

    model, chosen, detection = model or load_model(**settings), recorded | given, None
    if detect:
        detector = detector or recorded.get("detector")
        detection = load_detection(detector, chosen.get("detection_threshold"), chosen.get("fps"), settings)
    update = Update(source, model, model.record(), detection, clocks, drop_missing, new_model)
    changes = update_index(store or FolderStore.create(out, update.about()), update)
    phrases_of(model, update.about().model)  # now, so that the first search does not have to wait for them
    return changes, model


def _checked_model(
    store: Store, model: Embedder | PathLike | None, settings: ModelKeywords, lazily: bool = False
) -> Embedder:
    model, own = model or settings.get("model_path") or settings.get("backbone") or None, store.own_model()
    is_own = model is None and own and not settings.keys() & {"image_size", "flip_test"}
    if model is None or isinstance(model, str | os.PathLike):
        model = load_recorded(store.about().model, model or own, settings, lazily=lazily)
    if not is_own:
        check_model(store, model.record())
    return model
