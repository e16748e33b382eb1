"""Searches an index."""

import logging
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tbps import limits
from tbps.encoder import Encoder, load_model
from tbps.errors import UserError
from tbps.search.indexing import check_model, update_index
from tbps.search.store import Store
from tbps.utils.devices import Features, take
from tbps.utils.directory import PathLike

log = logging.getLogger(__name__)

SHORTLIST = 2000


class Match(NamedTuple):
    path: str
    score: float
    number: int  # the image's row in the index


def check_query(text: str, top_k: int) -> None:
    if not text.strip():
        raise UserError("The query is blank. Describe the person, such as: a woman in a red coat.")
    if len(text) > limits.QUERY_CHARACTERS:
        raise UserError(f"The query is longer than the limit of {limits.QUERY_CHARACTERS:,} characters. Shorten it.")
    if top_k < 1:
        raise UserError(f"top_k is {top_k}. Ask for at least 1.")


def best_rows(store: Store, embedding: torch.Tensor, how_many: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows with the highest exact dot products, in the rows' order, and those products."""
    count, vacant = store.rows()
    if count == len(vacant):
        return torch.empty(0, dtype=torch.long), torch.empty(0)
    scores = torch.from_numpy(store.features(count)["embedding"].numpy() @ embedding.numpy())
    if not scores.isfinite().all():
        raise UserError("Some scores are not finite. The model or the index is damaged: index anew.")
    scores[vacant] = -torch.inf
    rows = scores.topk(min(how_many, count - len(vacant))).indices.sort().values
    return rows, scores[rows]


class Index:
    """An index with its model, which is loaded from where the index recorded it unless one is given.

    A model that scores more than one vector an image (NAFS) rescores only the `shortlist` best by the global score.
    """

    def __init__(
        self,
        folder: PathLike,
        model: Encoder | PathLike | None = None,
        *,
        shortlist: int = SHORTLIST,
        device: str = "auto",
        gpus: Sequence[int] = (),
    ) -> None:
        if shortlist < 1:
            raise UserError(f"--shortlist is {shortlist}. Give at least 1.")
        self.store, self.shortlist = Store(Path(folder)), shortlist
        self.image_folder = self._found(self.store.about["images"])
        self.model = model if isinstance(model, Encoder) else self._load(model, device, gpus)
        check_model(self.store, self.model)
        self._turn = threading.Lock()  # one query already uses every core

    @classmethod
    def build(cls, images: PathLike, folder: PathLike, model: Encoder) -> "Index":
        """Makes or updates the index of a folder of images, and opens it."""
        for message in update_index(Path(images), Path(folder), model).unreadable:
            log.warning("%s", message)
        return cls(folder, model)

    def _found(self, recorded: str) -> Path:
        """A recorded path; or, if it moved along with the index, its new place."""
        try:
            moved = self.store.folder.resolve() / os.path.relpath(recorded, self.store.about["folder"])
        except ValueError:  # on another of Windows's drives, so it cannot have moved along
            return Path(recorded)
        return moved.resolve() if not Path(recorded).exists() and moved.exists() else Path(recorded)

    def _load(self, given: PathLike | None, device: str, gpus: Sequence[int]) -> Encoder:
        ((kind, recorded),) = self.store.about["model"].items()
        place = given or (self._found(recorded) if Path(recorded).is_absolute() else recorded)
        if kind == "model_path" and not Path(place).exists():
            raise UserError(f"The index's model, {place}, is not there. Give its new place with --model_path.")
        settings = self.store.about["settings"] | {"device": device, "gpus": gpus}
        if kind == "backbone" and not Path(place).is_file():
            return load_model(backbone=str(place), **settings)
        return load_model(place, **settings)

    def __len__(self) -> int:
        count, vacant = self.store.rows()
        return count - len(vacant)

    def path(self, number: int) -> Path | None:
        name = self.store.names([number])[0] if 0 <= number < limits.INDEX_IMAGES else None
        return self.image_folder / name if name else None

    def cut_warning(self, text: str) -> str | None:
        inputs = self.model.model.inputs
        return f"The model reads {inputs.length} tokens, so the query's end was cut off." if inputs.cuts(text) else None

    def search(self, text: str, top_k: int = 10) -> list[Match]:
        """The best matches, best first."""
        check_query(text, top_k)
        if warning := self.cut_warning(text):
            log.warning("%s", warning)
        with self._turn:
            return self._rank(self.model.encode_texts([text]), top_k)

    def _rank(self, query: Features, top_k: int) -> list[Match]:
        rescore = len(self.store.about["shapes"]) > 1
        rows, scores = best_rows(self.store, query["embedding"][0], max(top_k, self.shortlist * rescore))
        if rescore and len(rows):
            images = self.store.features(self.store.rows()[0])
            scores = torch.cat([self.model.score(query, take(images, part))[0] for part in rows.split(4096)])
        best = scores.argsort(descending=True, stable=True)[:top_k]
        found = zip(self.store.names(rows[best].tolist()), scores[best].tolist(), rows[best].tolist(), strict=True)
        return [Match(str(self.image_folder / name), score, row) for name, score, row in found if name]
