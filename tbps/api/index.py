"""`tbps.Index`: an index together with its model."""

import logging
import os
from pathlib import Path
from typing import Any

from tbps.api.loading import load_model
from tbps.errors import UserError
from tbps.exports import DESCRIPTION, is_hub_id
from tbps.runtime.onnx_model import open_onnx
from tbps.search.embedder import Embedder
from tbps.search.indexing import describe_passed_over, update_index
from tbps.search.searcher import Searcher
from tbps.search.store import Store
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
        store = Store(Path(folder))
        if model is None or isinstance(model, str | os.PathLike):
            model = _recorded_model(store, model, settings)
        super().__init__(store, model, shortlist)

    @classmethod
    def build(cls, images: PathLike, folder: PathLike, model: Embedder, *, drop_missing: bool = False) -> "Index":
        """Makes or updates the index of a folder of images, and opens it."""
        changes = update_index(Path(images), Path(folder), model, drop_missing=drop_missing)
        for message in filter(None, [*changes.unreadable, describe_passed_over(changes)]):
            log.warning("%s", message)
        return cls(folder, model)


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
