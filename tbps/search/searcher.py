"""Answers queries from a store and the model that filled it."""

import logging
import threading
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tbps import limits
from tbps.errors import UserError
from tbps.search.embedder import Arrays, Embedder
from tbps.search.indexing import check_model
from tbps.search.ranking import first_stage, rescore_shortlist, shortlist
from tbps.search.store import Store

log = logging.getLogger(__name__)

SHORTLIST = 2000


class Match(NamedTuple):
    """One image that a search found."""

    path: str
    score: float  # higher is better; it is not a probability
    number: int  # the image's row in the index


def check_query(text: str, top_k: int) -> None:
    """Refuses a query that cannot be answered, before any model is loaded."""
    if not text.strip():
        raise UserError("The query is blank. Describe the person, such as: a woman in a red coat.")
    if len(text) > limits.QUERY_CHARACTERS:
        raise UserError(f"The query is longer than the limit of {limits.QUERY_CHARACTERS:,} characters. Shorten it.")
    if top_k < 1:
        raise UserError(f"top_k is {top_k}. Ask for at least 1.")


class Searcher:
    """A model that rescores, such as NAFS, does so only for the `shortlist` best images by their embeddings."""

    def __init__(self, store: Store, model: Embedder, shortlist: int | None = None) -> None:
        if shortlist is not None and shortlist < 1:
            raise UserError(f"--shortlist is {shortlist}. Give at least 1.")
        check_model(store, model)
        self.store, self.model, self.shortlist = store, model, shortlist or model.shortlist or SHORTLIST
        self.image_folder = store.locate(store.about["images"])
        self._busy = threading.Lock()  # one query already uses every core

    def __len__(self) -> int:
        count, vacant = self.store.rows()
        return count - len(vacant)

    def path(self, number: int) -> Path | None:
        """The file of the image with this number, if there is one."""
        name = self.store.names([number])[0] if 0 <= number < limits.INDEX_IMAGES else None
        return self.image_folder / name if name else None

    def cut_warning(self, text: str) -> str | None:
        """A message if the query is longer than the model reads."""
        return self.model.cut_warning(text)

    def search(self, text: str, top_k: int = 10) -> list[Match]:
        """The best matches, best first."""
        check_query(text, top_k)
        if warning := self.cut_warning(text):
            log.warning("%s", warning)
        with self._busy:
            return self._rank(self.model.embed_text(text), top_k)

    def _rank(self, query: Arrays, top_k: int) -> list[Match]:
        scores, in_use = first_stage(self.store, query["embedding"][0])
        if self.model.rescores and in_use:
            images = self.store.arrays(len(scores))

            def rescore(rows: np.ndarray) -> np.ndarray:
                return self.model.rescore(query, {name: array[rows] for name, array in images.items()})

            rows, scores = rescore_shortlist(scores, min(max(top_k, self.shortlist), in_use), rescore)
        else:
            rows = shortlist(scores, min(top_k, in_use))
            scores = scores[rows]
        best = np.argsort(-scores, kind="stable")[:top_k]
        found = zip(self.store.names(rows[best].tolist()), scores[best].tolist(), rows[best].tolist(), strict=True)
        return [Match(str(self.image_folder / name), score, row) for name, score, row in found if name]
