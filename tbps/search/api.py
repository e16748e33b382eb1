"""`tbps.Index`, which is an index together with its model, and `tbps.forget`."""

import os
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from tbps.footage.clocks import Clocks, PerCamera, parse_cut_off
from tbps.footage.detection import Detector
from tbps.inference.api import load_recorded
from tbps.inference.encoder import BaseEncoder
from tbps.inference.onnx import OnnxEncoder
from tbps.inference.reranking import OtherModel, Reranker
from tbps.models.export_format import DESCRIPTION, LARGE_BYTES, WEIGHTS, ExportInfo
from tbps.search.indexing import Indexer
from tbps.search.indexing.forgetting import Forgotten, forget_in
from tbps.search.indexing.models import check_model, is_on_hub
from tbps.search.searcher import Searcher
from tbps.search.stores import open_store
from tbps.search.stores.store import Store, write_folder
from tbps.settings import Flags
from tbps.settings.scopes import MACHINE, check_keywords
from tbps.utils import PathLike, UserError, log
from tbps.utils.cache import cache_entry, model_code_digest


class Index(Searcher):
    """The index in a folder or at a database's URL, ready to `search`.

    It uses its own model, unless `model` is that one's path or is already loaded.
    `reranker` orders the best matches again. It is any other model, or has the members of `Reranker`. Other keywords,
    such as `device` and `plugin`, go to `load_model`. Opened `lazily`, as the commands open it, it starts without
    PyTorch, and opens the whole model only for a photo.
    """

    def __init__(
        self,
        folder: PathLike,
        model: BaseEncoder | PathLike | None = None,
        *,
        reranker: Reranker | BaseEncoder | None = None,
        lazily: bool = False,
        **settings: Any,
    ) -> None:
        store = open_store(folder)
        shortlist = settings.pop("shortlist", None)
        check_keywords("Index", settings)

        def open_model() -> BaseEncoder:
            with suppress(UserError):  # the index may have been made anew with another
                return _checked_model(store, model, settings)
            return _checked_model(store, None, settings | {"model_path": "", "backbone": ""})

        second = reranker if reranker is None or isinstance(reranker, Reranker) else OtherModel(reranker)
        quick = text_half(store, settings) if lazily and model is None else None
        super().__init__(store, quick or _checked_model(store, model, settings), open_model, second, shortlist)

    @classmethod
    def build(
        cls,
        images: PathLike,
        folder: PathLike,
        model: BaseEncoder | None = None,
        *,
        drop_missing: bool = False,
        new_model: bool = False,
        detect: bool = False,
        detector: Detector | PathLike | None = None,
        detection_threshold: float | None = None,
        fps: float | None = None,
        time_zone: PerCamera | None = None,
        clock_offset: PerCamera | None = None,
        **settings: Any,
    ) -> "Index":
        """Makes or updates the index `folder` of the files in `images`, and opens it.

        The keywords are the flags of `tbps index`. `detector` may also be an object.
        """
        check_keywords("Index.build", settings)
        clocks = Clocks.parse(time_zone, clock_offset)
        flags = (drop_missing, new_model, detect, detector, detection_threshold, fps)
        update = Indexer(Path(images), folder, model, *flags, clocks, settings).prepare()
        for message in update.run().messages():
            log.warning("%s", message)
        if update.model.loaded:
            return cls(folder, update.model.loaded)
        return cls(folder, **{name: value for name, value in settings.items() if name in MACHINE})


def text_half(store: Store, flags: Flags) -> BaseEncoder | None:
    """Opens an ONNX export of a large model's text half, if it can have one. The first call puts it into the cache."""
    record, copy = store.info().model, store.own_model()
    is_backbone = is_on_hub(record) and "backbone" in record.origin  # an export on the hub may have to do without torch
    is_large = any(file.stat().st_size > LARGE_BYTES for file in copy.glob(WEIGHTS)) if copy else is_backbone
    if not is_large or len(record.shapes) > 1 or flags.keys() - {"look_alikes", "check_outfits", "device"}:
        return None
    key = (copy and (copy / DESCRIPTION).read_bytes(), record.fingerprint, record.settings, model_code_digest())
    with cache_entry("sentences", key, [copy] if copy else []) as folder, suppress(UserError, OSError):
        if not folder.exists() and folder.parent.name == "sentences":  # and not in a stand-in for the cache
            from tbps.inference.export_onnx import write_text_half

            whole = _checked_model(store, None, {"device": "cpu", "precision": "fp32"})
            write_folder(folder, partial(write_text_half, whole, record))
        model = OnnxEncoder(folder, ExportInfo.read(folder), flags, record.origin)
        model.whole_model = cache(lambda: _checked_model(store, None, flags))
        return model
    return None


def _checked_model(store: Store, model: BaseEncoder | PathLike | None, settings: Flags) -> BaseEncoder:
    """Opens the model that is named, or else the index's, and refuses it unless it gives the index's features."""
    model = model or settings.get("model_path") or settings.get("backbone") or None
    record, copy = store.info().model, store.own_model()
    changed = settings.keys() & {"image_size", "flip_test", "image_positions", "pixel_statistics", "tokenizer"}
    is_its_own = model is None and not changed and (copy or (record.tokenizer and is_on_hub(record)))
    if model is None or isinstance(model, str | os.PathLike):
        model = load_recorded(record, model or copy, settings)
    if not is_its_own:  # the check reads all the weights
        check_model(store, model.record())
    return model


def forget(
    index: PathLike, *targets: int | PathLike, before: str | datetime | None = None, yes: bool = False
) -> Forgotten:
    """Erases matches by their numbers, and files or folders by their paths, as `tbps forget` does.

    A number stands for its whole track. Copies of a file are erased with it. The files themselves are not touched.
    `before` erases everyone who was seen before a time, or longer ago than a period such as "30d". If that is
    most of the index, it has to be confirmed with `yes`, except in a daily run.
    """
    if not targets and not before:
        raise UserError("Say what to forget: a match's number, a file or a folder, or a time with --before.")
    cut_off = parse_cut_off(before) if before else None
    return forget_in(open_store(index), targets, cut_off, yes=yes)
