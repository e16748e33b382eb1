"""Answers queries from a store and the model that filled it."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
from PIL import Image

from tbps.datasets.images import load_image
from tbps.datasets.words import words_with_letters
from tbps.footage.tracking import SIGHTINGS_EACH
from tbps.inference.language.description import Description
from tbps.inference.language.negation import Understood
from tbps.inference.language.phrases import Phrases
from tbps.inference.protocol import Candidates, Embedder, Reranker
from tbps.inference.reranking import LOOK_ALIKES, RESCORED_AT_ONCE, OwnScore, SecondLook, with_look_alikes
from tbps.search.clips import write_clip
from tbps.search.filters import Filter
from tbps.search.indexing.models import phrases_of
from tbps.search.pictures import read_picture
from tbps.search.query import SAMPLED_ROWS, Blend, blend, check_query
from tbps.search.records import Match, nobody_fits
from tbps.search.stores.store import Store, find_match
from tbps.search.visits import with_visits
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)

LOOKED_AT_AGAIN = 20  # unless the model or the user says how many
OUTFIT_SHORTLIST = 500  # so many of the best matches are checked for swapped colours

Order = Literal["score", "time"]
Example = int | Match | PathLike | Image.Image  # an earlier match or its number, or a photo of one person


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
    understood: str = ""  # how the sentence was read, if it has a negation


class Searcher:
    """Ranks by one dot product. A `reranker`, or else the model's own full score, then orders the `shortlist` best.

    It follows the store, which may be updated or made anew meanwhile. If that then has another model, `open_model` is
    called for it.
    """

    def __init__(
        self,
        store: Store,
        model: Embedder,
        open_model: Callable[[], Embedder],
        reranker: Reranker | None = None,
        shortlist: int | None = None,
    ) -> None:
        if shortlist is not None and shortlist < 1:
            raise UserError(f"--shortlist is {shortlist}. Give at least 1.")
        self.store, self.model, self.reranker, self.shortlist = store, model, reranker, shortlist
        self._open_model, self._made_with = open_model, store.about().model
        self._phrases: Phrases | None = None
        self._busy = threading.Lock()  # one query already uses every core

    def __len__(self) -> int:
        return self.store.count()

    def match(self, earlier: Match | int) -> Match:
        """The sighting that an earlier match or a number stands for, if the index still has the same picture there."""
        return find_match(self.store, earlier)

    def picture(self, match: Match | int, *, whole_frame: bool = False) -> Image.Image:
        """The person of a match. With `whole_frame`, the frame that they are in, with their box drawn."""
        return read_picture(self.match(match), whole_frame=whole_frame)

    def clip(self, match: Match | int, out: PathLike) -> None:
        """Writes an MP4 of a match's track, from just before the person appears, with their box drawn."""
        write_clip(self.store, self.match(match), Path(out))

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
        order: Order = "score",
    ) -> list[Match]:
        """The best matches, best first or in the `order` of time. The keywords are the flags of `tbps search`.

        `like` and `unlike` take earlier matches, their numbers, paths of photos, or PIL images.
        """
        if order not in get_args(Order):
            raise UserError(f'order is {order!r}. Give "score" or "time".')
        query = Query(text, _several(like), _several(unlike), Filter.parse(within, after, before), every_sighting)
        answer = self.answer(query, top_k)
        if answer.understood:
            log.info("Understood as: %s", answer.understood)
        for warning in filter(None, [nobody_fits(answer.matches), *answer.warnings]):
            log.warning("%s", warning)
        return sorted(answer.matches, key=Match.first_seen) if order == "time" else answer.matches

    def answer(self, query: Query, top_k: int) -> Answer:
        """`search`, with its warnings given back and not logged."""
        check_query(query.text, top_k, likes=len(query.like), unlikes=len(query.unlike))
        with self._busy:
            while True:
                if not self._made_with.is_same_as(made_with := self.store.about().model):
                    self.model, self._made_with, self._phrases = self._open_model(), made_with, None
                try:
                    described = self._describe(query.text)
                    found = self._rank(query, described, top_k) if described or query.like else []
                    matches = with_visits(self.store, self._judged(found, described))
                except ValueError:  # as when the vectors have just become another model's
                    if self._made_with.is_same_as(self.store.about().model):
                        raise
                else:
                    if self._made_with.is_same_as(self.store.about().model):
                        break
            understood = described.understood if described else Understood(query.text)
            warnings = self._warnings(query, understood, matches) if described or query.like else []
            if query.text.strip() and not described:
                warnings.insert(
                    0, "The model knows no word of the sentence, so it cannot search by it. Use other words."
                )
        return Answer(matches, warnings, str(understood) if understood.wanted != query.text else "")

    def _warnings(self, query: Query, understood: Understood, matches: list[Match]) -> list[str]:
        found = [self.model.cut_warning(understood.wanted)]
        found += [f'The search cannot honour "{part}", and so ignores it.' for part in understood.left_out]
        if words := self.model.unknown_words(understood.wanted):
            found.append(f"The model does not know these words, so they cannot guide it: {', '.join(words[:10])}.")
        if query.filter.spans and (name := self.store.guessed_file()):
            found.append(
                f"The times of some files, such as {name.decode(errors='replace')!r}, are only guesses, so the time "
                "filter may hide someone in them."
            )
        if not matches:
            cause = "Nothing in the index passes the filters." if query.filter != Filter() else "Nobody else is left."
            found.append(cause if len(self) else "The index is empty.")
        return list(filter(None, found))

    def _describe(self, sentence: str) -> Description | None:
        """None if the model knows none of its words. It would then rank by chance, and with high scores."""
        if set(words_with_letters(sentence)) <= set(self.model.unknown_words(sentence)):
            return None
        self._phrases = self._phrases or phrases_of(self.model, self._made_with)
        # A re-ranker of one's own is trusted to know which garment has which colour.
        return Description(sentence, self.model, self._phrases, self.model.checks_outfits and not self.reranker)

    def _rank(self, query: Query, described: Description | None, top_k: int) -> list[Match]:
        likes, unlikes = ([self._embedding(one) for one in part] for part in (query.like, query.unlike))
        sentence = described.vector + described.away if described else None
        weights = blend(sentence, likes, unlikes, self.store.sample(SAMPLED_ROWS)) if likes or unlikes else None
        direction = weights.direction(sentence) if weights else np.asarray(sentence)
        refused = {self.match(one).person for one in query.unlike if isinstance(one, int | np.integer | Match)}
        reranker = self._second_stage(described)
        second_look = self._second_look()
        chosen = None if second_look else self.shortlist
        shortlist = max(chosen or reranker.shortlist, top_k) if reranker else 0

        size = shortlist or SIGHTINGS_EACH * (top_k + len(refused))
        size = max(size, second_look.shortlist if second_look else 0, LOOK_ALIKES if self.model.look_alikes else 0)
        while True:  # sightings of one track use up places, so more may be needed than matches
            found = self.store.nearest(direction, size, query.filter)
            if reranker and described and found:
                found = self._reranked(reranker, described, found, weights)
            wanted = [match for match in found if match.person not in refused]
            if len(_distinct(wanted, query)) >= top_k or len(found) < size:
                break
            size *= 4
        if second_look and described and wanted:
            best = self._reranked(second_look, described, wanted[: second_look.shortlist], weights)
            wanted = _followed_by(best, wanted[len(best) :])
        if self.model.look_alikes and described and wanted:
            wanted[:LOOK_ALIKES] = self._with_look_alikes(wanted[:LOOK_ALIKES])
        return _distinct(wanted, query)[:top_k]

    def _with_look_alikes(self, best: list[Match]) -> list[Match]:
        embeddings = self.store.features([match.number for match in best])["embedding"]
        return _by_score(best, with_look_alikes(np.array([match.score for match in best]), embeddings))

    def _second_look(self) -> SecondLook | None:
        """Encoding pictures is slow, so its shortlist does not grow with the number of matches that are asked for."""
        if self.reranker or not self.model.unstored:
            return None
        return SecondLook(self.model, self.shortlist or self.model.shortlist or LOOKED_AT_AGAIN)

    def _second_stage(self, described: Description | None) -> Reranker | None:
        if not described:
            return None
        for_outfit = None if described.outfit is None else OwnScore(self.model, OUTFIT_SHORTLIST)
        return self.reranker or OwnScore.of(self.model) or for_outfit

    def _reranked(
        self, reranker: Reranker, described: Description, matches: list[Match], weights: Blend | None
    ) -> list[Match]:
        parts, vectors = [], []
        for start in range(0, len(matches), RESCORED_AT_ONCE):
            part = matches[start : start + RESCORED_AT_ONCE]
            features = self.store.features([match.number for match in part])
            candidates = Candidates(described.understood.wanted, described.text, features, map(_picture, part))
            parts.append(np.asarray(reranker.rerank(candidates)))
            vectors.append(features["embedding"])
        scores, embeddings = np.concatenate(parts), np.concatenate(vectors)
        # A re-ranker of one's own may score on any scale, and a negation has to count on that one.
        scale = scores.std() / ((embeddings @ described.vector).std() + 1e-9) if self.reranker else 1
        scores = scores + scale * described.correction(embeddings)
        if weights:
            scores = weights.text_weight * scores + embeddings @ weights.examples
        return _by_score(matches, scores)

    def _judged(self, matches: list[Match], described: Description | None) -> list[Match]:
        if not described or not matches:
            return matches
        verdicts = described.verdicts(self.store.features([match.number for match in matches])["embedding"])
        return [replace(match, **verdict._asdict()) for match, verdict in zip(matches, verdicts, strict=True)]

    def _embedding(self, example: Example) -> np.ndarray:
        if isinstance(example, int | np.integer | Match):
            return self.store.features([self.match(example).number])["embedding"][0]
        photo = example if isinstance(example, Image.Image) else load_image(Path(example))
        return self.model.embed_images([photo])["embedding"][0]


def _by_score(matches: list[Match], scores: np.ndarray) -> list[Match]:
    rescored = [replace(match, score=score) for match, score in zip(matches, scores.tolist(), strict=True)]
    return sorted(rescored, key=lambda match: -match.score)


def _followed_by(best: list[Match], rest: list[Match]) -> list[Match]:
    """The scores of the `rest` are lowered, if they would otherwise exceed one of the `best`."""
    excess = max(rest[0].score - best[-1].score, 0) if rest else 0
    return best + [replace(match, score=match.score - excess) for match in rest]


def _distinct(found: list[Match], query: Query) -> list[Match]:
    """The first sighting of each track, unless the query wants them all."""
    matches: dict[int, Match] = {}
    for match in found:
        matches.setdefault(match.number if query.every_sighting else match.person, match)
    return list(matches.values())


def _several(examples: Example | Sequence[Example]) -> list[Example]:
    is_one = isinstance(examples, int | np.integer | Match | str | os.PathLike | Image.Image)
    return [examples] if is_one else list(examples)  # type: ignore[arg-type, list-item]


def _picture(match: Match) -> Image.Image:
    """A file that is gone must not end the search. It shows nobody, and so ranks low."""
    try:
        return read_picture(match)
    except UserError:
        return Image.new("RGB", (8, 16), "grey")
