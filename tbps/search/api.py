"""`tbps.Index`: an index together with its model."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Unpack

from tbps.footage.clocks import Clocks, PerCamera
from tbps.footage.detection import Detector
from tbps.inference.loading import load_recorded
from tbps.inference.protocol import Embedder, Reranker
from tbps.inference.reranking import OtherModel
from tbps.search.indexing.indexer import Indexer
from tbps.search.indexing.models import check_model
from tbps.search.searcher import Searcher
from tbps.search.stores.opening import open_store
from tbps.search.stores.store import Store
from tbps.settings.keywords import ModelKeywords
from tbps.settings.scopes import MACHINE, check_keywords
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)


class Index(Searcher):
    """The index in a folder or at a database's URL, ready to `search`.

    It uses its own model, unless `model` is that one's path or is already loaded.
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
        store, shortlist = open_store(folder), settings.pop("shortlist", None)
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
        check_keywords("Index.build", settings)
        clocks, finding = Clocks.parse(time_zone, clock_offset), (detect, detector, detection_threshold, fps)
        indexer = Indexer(Path(images), folder, model, drop_missing, new_model, *finding, clocks, settings)
        for message in indexer.update().messages():
            log.warning("%s", message)
        on_machine = {name: value for name, value in settings.items() if name in MACHINE}
        return cls(folder, indexer.model) if indexer.model else cls(folder, **on_machine)  # type: ignore[arg-type]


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
