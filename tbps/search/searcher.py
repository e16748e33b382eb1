"""Answers queries from a store and the model that filled it."""

import logging
import os
import threading
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from tbps.datasets.images import load_image
from tbps.encoders.protocol import Arrays, Embedder
from tbps.encoders.shortlist import rescore_shortlist, shortlist
from tbps.errors import UserError
from tbps.search.indexing import check_model
from tbps.search.items import Item, Match
from tbps.search.pictures import read_picture
from tbps.search.query import Blend, blend, check_query
from tbps.search.ranking import first_stage
from tbps.search.selection import Filter, Selector
from tbps.search.store import Store
from tbps.utils.directory import PathLike

log = logging.getLogger(__name__)

SHORTLIST = 2000

Example = int | Match | Item | PathLike | Image.Image  # an earlier match or its number, or a photo of one person


class Query(NamedTuple):
    """Everything that decides a ranking."""

    text: str = ""
    like: Sequence[Example] = ()
    unlike: Sequence[Example] = ()
    filter: Filter = Filter()
    every_sighting: bool = False


class Answer(NamedTuple):
    """The matches, best first, and what the user should know about them."""

    matches: list[Match]
    warnings: list[str]


class Searcher:
    """A model that rescores, such as NAFS, does so only for the `shortlist` best items by their embeddings.

    It follows the index on disk, which may be updated or made anew while this object is in use.
    """

    def __init__(self, store: Store, model: Embedder, shortlist: int | None = None) -> None:
        if shortlist is not None and shortlist < 1:
            raise UserError(f"--shortlist is {shortlist}. Give at least 1.")
        check_model(store, model)
        self.store, self.model, self.shortlist = store, model, shortlist or model.shortlist or SHORTLIST
        self.image_folder = store.locate(store.about["images"])
        self._selector = Selector(store)  # of the store that the model was last checked against
        self._busy = threading.Lock()  # one query already uses every core

    def current_store(self) -> Store:
        """The store, opened again if the index has been made anew, or if its images or its model have moved."""
        if (store := Store(self.store.folder)).about != self.store.about:
            self.store, self.image_folder = store, store.locate(store.about["images"])
        return self.store

    def model_for(self, store: Store) -> Embedder:
        """The model for an index that has changed. Here it has to be the same one."""
        check_model(store, self.model)
        return self.model

    def __len__(self) -> int:
        count, vacant = self.current_store().rows()
        return count - len(vacant)

    def path(self, number: int) -> Path | None:
        """The file of the item with this number, if there is one."""
        item = self.current_store().item(number)
        return self.image_folder / os.fsdecode(item.file.name) if item else None

    def match(self, item: Item, score: float = 0.0) -> Match:
        """An item of this index as a match."""
        return Match.of(item, str(self.image_folder / os.fsdecode(item.file.name)), score)

    def picture(self, match: Match | int, *, whole_frame: bool = False) -> Image.Image:
        """The person of a match. With `whole_frame`, the frame that they are in, with their box drawn."""
        return read_picture(self.match(_item(self.current_store(), match)), whole_frame=whole_frame)

    def cut_warning(self, text: str) -> str | None:
        """A message if the query is longer than the model reads."""
        return self.model.cut_warning(text)

    def search(
        self,
        text: str = "",
        top_k: int = 10,
        *,
        like: Example | Sequence[Example] = (),
        unlike: Example | Sequence[Example] = (),
        within: PathLike | None = None,
        after: str | datetime | None = None,
        before: str | datetime | None = None,
        every_sighting: bool = False,
    ) -> list[Match]:
        """The best matches, best first. The keywords are the flags of `tbps search`.

        `like` and `unlike` take earlier matches, their numbers, paths of photos, or PIL images.
        """
        query = Query(text, _several(like), _several(unlike), Filter.parse(within, after, before), every_sighting)
        matches, warnings = self.answer(query, top_k)
        for warning in warnings:
            log.warning("%s", warning)
        return matches

    def answer(self, query: Query, top_k: int) -> Answer:
        """`search`, with its warnings given back and not logged."""
        check_query(query.text, top_k, likes=len(query.like), unlikes=len(query.unlike))
        with self._busy:
            while True:
                if (store := self.current_store()) is not self._selector.store:
                    self.model, self._selector = self.model_for(store), Selector(store)
                matches = self._rank(store, query, top_k)
                if self.current_store() is store:  # or it was made anew in the middle of this query
                    return Answer(matches, self._warnings(query, matches))

    def _warnings(self, query: Query, matches: list[Match]) -> list[str]:
        found = [self.cut_warning(query.text)]
        if words := self.model.unknown_words(query.text):
            found.append(f"The model does not know these words, so they cannot guide it: {', '.join(words[:10])}.")
        if query.filter.has_times and self._selector.undated:
            found.append("An earlier tbps made this index, so the files' times are used. Index again to read EXIF's.")
        if not matches:
            cause = "Nothing in the index passes the filters." if query.filter != Filter() else "Nobody else is left."
            found.append(cause if len(self) else "The index is empty.")
        return list(filter(None, found))

    def _rank(self, store: Store, query: Query, top_k: int) -> list[Match]:
        # An update can hand a row to a new item after it has been scored. Such an item has a later number.
        later = store.next_number()
        rows = self._selector.rows(query.filter, self.image_folder)
        likes, unlikes = ([self._embedding(store, one) for one in part] for part in (query.like, query.unlike))
        if not (count := store.rows()[0]):
            return []
        text = self.model.embed_text(query.text) if query.text.strip() else None
        direction = text["embedding"][0] if text else None
        weights = blend(direction, likes, unlikes, store.arrays(count)["embedding"]) if likes or unlikes else None
        if weights:
            direction = weights.examples + (0 if direction is None else weights.text_weight * direction)
        scores, candidates = first_stage(store, np.asarray(direction), rows)
        refused = {_item(store, one).person for one in query.unlike if _is_indexed(one)}

        size = top_k
        while candidates:  # sightings of one track use up places, so more rows may be needed than matches
            places, found = self._best(store, scores, min(size, candidates), candidates, text, weights)
            matches: dict[int, Match] = {}
            for item, score in zip(store.items(places.tolist()), found.tolist(), strict=True):
                if item and item.number < later and item.person not in refused:
                    matches.setdefault(item.number if query.every_sighting else item.person, self.match(item, score))
            if len(matches) >= top_k or size >= candidates:
                return list(matches.values())[:top_k]
            size *= 4
        return []

    def _best(
        self, store: Store, scores: np.ndarray, size: int, candidates: int, text: Arrays | None, weights: Blend | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `size` best rows in order, and their final scores."""
        if text and self.model.rescores:
            images = store.arrays(len(scores))

            def rescore(rows: np.ndarray) -> np.ndarray:
                found = self.model.rescore(text, {name: array[rows] for name, array in images.items()})
                return weights.text_weight * found + images["embedding"][rows] @ weights.examples if weights else found

            rows, scores = rescore_shortlist(scores, min(max(size, self.shortlist), candidates), rescore)
        else:
            rows = shortlist(scores, size)
            scores = scores[rows]
        order = np.argsort(-scores, kind="stable")[:size]
        return rows[order], scores[order]

    def _embedding(self, store: Store, example: Example) -> np.ndarray:
        if _is_indexed(example):
            row = _item(store, example).row
            return np.array(store.arrays(store.rows()[0])["embedding"][row])
        photo = example if isinstance(example, Image.Image) else load_image(Path(str(example)))
        return self.model.embed_images([photo])["embedding"][0]


def _several(examples: Example | Sequence[Example]) -> list[Example]:
    is_one = _is_indexed(examples) or isinstance(examples, str | os.PathLike | Image.Image)
    return [examples] if is_one else list(examples)  # type: ignore[arg-type, list-item]


def _is_indexed(example: object) -> bool:
    return isinstance(example, int | np.integer | Match | Item)


def _item(store: Store, example: Any) -> Item:
    """The item that an earlier match or a number stands for, if the index still holds the same picture under it."""
    earlier = example.item if isinstance(example, Match) else example if isinstance(example, Item) else None
    number = int(getattr(example, "number", example))
    item = store.item(number)
    if not item or (earlier and earlier.token != item.token):
        raise UserError(f"The index has no match {number}, or no longer has it. Search again for its present number.")
    return item
