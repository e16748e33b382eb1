"""`tbps.Index`, which is a store together with its model. `Index._answer` is one search, from top to bottom."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
from PIL import Image

from tbps.datasets.images import load_image
from tbps.datasets.words import words_with_letters
from tbps.footage.clocks import Clocks, PerCamera
from tbps.footage.detection import Detector
from tbps.footage.tracking import SIGHTINGS_EACH
from tbps.inference.encoder import BaseEncoder
from tbps.inference.language.description import Description, Prompts, Verdict
from tbps.inference.language.negation import Understood
from tbps.inference.reranking import RESCORED_AT_ONCE, Candidates, OtherModel, Reranker, Stage, second_stages
from tbps.search.clips import write_clip
from tbps.search.indexing import Indexer
from tbps.search.indexing.models import checked_model, prompts_of, text_half
from tbps.search.pictures import read_picture
from tbps.search.query import Answer, Blend, Exemplar, Order, Query, blend, check_query
from tbps.search.records import Filter, Match
from tbps.search.stores import open_store
from tbps.search.visits import with_visits
from tbps.settings.scopes import MACHINE, check_keywords
from tbps.utils import PathLike, UserError, chunks, log

SAMPLED_ROWS = 1024  # of the index, to weigh a query's examples against its sentence
GREY_PROBES = 4  # how many of the greyest-looking sightings are opened
GREY_PICTURES = "Some pictures have no colour, as at night. Colours cannot find people in those, so also try without."
UNKNOWN_SENTENCE = "The model knows no word of the sentence, so it cannot search by it. Use other words."


class Index:
    """The index in a folder or at a database's URL, ready to `search`.

    It uses its own model, unless `model` is that one's path or is already loaded.
    `reranker` orders the best matches again. It is any other model, or has the members of `Reranker`. Other keywords,
    such as `device` and `plugin`, go to `load_model`. Opened `lazily`, as the commands open it, it starts without
    PyTorch, and opens the whole model only for a photo.

    The index may be updated, or made anew, while it is open. If it then has another model, that one is opened.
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
        self.store = open_store(folder)
        self.shortlist: int | None = settings.pop("shortlist", None)
        if self.shortlist is not None and self.shortlist < 1:
            raise UserError(f"--shortlist is {self.shortlist}. Give at least 1.")
        check_keywords("Index", settings)
        self.reranker = reranker if reranker is None or isinstance(reranker, Reranker) else OtherModel(reranker)
        self._record = self.store.info().model  # of `self.model`. It is read first, as a new one may come meanwhile
        quick = text_half(self.store, settings) if lazily and model is None else None
        self.model = quick or checked_model(self.store, model, settings)
        self._given_model = model
        self._settings = settings
        self._prompts: Prompts | None = None
        self._found_grey: dict[tuple[int, Filter], bool] = {}  # for the last size of the index and the last filter
        self._busy = threading.Lock()  # one query already uses every core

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

    def __len__(self) -> int:
        return self.store.count()

    def match(self, earlier: Match | int) -> Match:
        """Finds the sighting that an earlier match or a number stands for, if the index still has that picture."""
        return self.store.match(earlier)

    def picture(self, match: Match | int, *, whole_frame: bool = False) -> Image.Image:
        """Reads the person of a match. With `whole_frame`, it is the frame that they are in, with their box drawn."""
        return read_picture(self.match(match), whole_frame=whole_frame)

    def clip(self, match: Match | int, out: PathLike) -> None:
        """Writes an MP4 of a match's track, from just before the person appears, with their box drawn."""
        write_clip(self.store, self.match(match), Path(out))

    def search(
        self,
        text: str = "",
        top_k: int = 10,
        *,
        like: Exemplar | Sequence[Exemplar] = (),
        unlike: Exemplar | Sequence[Exemplar] = (),
        within: PathLike | None = None,
        after: str | datetime | None = None,
        before: str | datetime | None = None,
        every_sighting: bool = False,
        order: Order = "score",
    ) -> list[Match]:
        """Finds the best matches, best first or in the `order` of time. The keywords are the flags of `tbps search`.

        `like` and `unlike` take earlier matches, their numbers, paths of photos, or PIL images.
        """
        if order not in get_args(Order):
            raise UserError(f'order is {order!r}. Give "score" or "time".')
        query = Query(text, _as_list(like), _as_list(unlike), Filter.parse(within, after, before), every_sighting)
        answer = self.answer(query, top_k)
        if answer.understood:
            log.info("Understood as: %s", answer.understood)
        for warning in filter(None, [answer.nobody_fits(), *answer.warnings]):
            log.warning("%s", warning)
        return sorted(answer.matches, key=Match.first_seen) if order == "time" else answer.matches

    def answer(self, query: Query, top_k: int) -> Answer:
        """Searches as `search` does, but gives the warnings back. If the index gets a new model, it starts again."""
        check_query(query.text, top_k, likes=len(query.like), unlikes=len(query.unlike))
        with self._busy:
            while True:
                if not self._record.is_same_as(record := self.store.info().model):
                    self.model = self._open_model()
                    self._record = record
                    self._prompts = None
                try:
                    answer = self._answer(query, top_k)
                except Exception:  # as when the vectors have just become another model's
                    if self._record.is_same_as(self.store.info().model):
                        raise
                else:
                    if self._record.is_same_as(self.store.info().model):
                        return answer

    def _open_model(self) -> BaseEncoder:
        """Opens the model that the index has now. It tries the one that was given first."""
        with suppress(UserError):
            return checked_model(self.store, self._given_model, self._settings)
        return checked_model(self.store, None, self._settings | {"model_path": "", "backbone": ""})

    def _answer(self, query: Query, top_k: int) -> Answer:
        # 1. Embed the sentence, and move its vector away from whatever it negates.
        described = self._read(query.text)
        warnings = [UNKNOWN_SENTENCE] if query.text.strip() and not described else []
        if not described and not query.like:
            return Answer([], warnings)
        sentence = described.vector + described.negation_offset if described else None

        # 2. Blend the sentence with the examples into one direction.
        likes = [self._embedding(example) for example in query.like]
        unlikes = [self._embedding(example) for example in query.unlike]
        weights = blend(sentence, likes, unlikes, self.store.sample(SAMPLED_ROWS)) if likes or unlikes else None
        direction = np.asarray(sentence)
        if weights:
            direction = weights.examples if sentence is None else weights.examples + weights.text_weight * sentence

        # 3. Fetch the sightings that lie furthest in that direction. Only a sentence has second stages.
        stages = []
        if described:
            has_outfit = described.outfit is not None
            stages = second_stages(self.model, self.shortlist, self.reranker, has_outfit=has_outfit, in_index=True)
        matches = self._nearest(query, direction, top_k, stages)

        # 4. Let each stage order the best of them again, and keep one sighting of each track.
        if described and matches:
            for stage in stages:
                matches = self._reranked(matches, stage, described, weights)
        matches = _distinct(matches, query)[:top_k]

        # 5. Say whether each match fits the sentence, and which matches are likely one person.
        if described and matches:
            verdicts = described.verdicts(self.store.features([match.number for match in matches])["embedding"])
            is_grey = partial(_is_grey, known={})
            if described.has_colours and self._has_grey(described, query.filter, matches, is_grey):
                warnings.append(GREY_PICTURES)
                verdicts = [Verdict() if is_grey(one) else own for one, own in zip(matches, verdicts, strict=True)]
            matches = [replace(match, **verdict._asdict()) for match, verdict in zip(matches, verdicts, strict=True)]
        matches = with_visits(self.store, matches)

        understood = described.understood if described else Understood(query.text)
        warnings += self._warnings(query, understood, matches)
        return Answer(matches, warnings, str(understood) if understood.wanted != query.text else "")

    def _read(self, sentence: str) -> Description | None:
        """Reads a sentence, unless the model knows none of its words. It would then rank by chance."""
        if set(words_with_letters(sentence)) <= set(self.model.tokenizer.unknown_words(sentence)):
            return None
        self._prompts = self._prompts or prompts_of(self.model, self._record)
        # A re-ranker of one's own is trusted to know which garment has which colour.
        return Description(sentence, self.model, self._prompts, self.model.checks_outfits and not self.reranker)

    def _has_grey(
        self, described: Description, where: Filter, matches: list[Match], is_grey: Callable[[Match], bool]
    ) -> bool:
        """Looks for pictures with no colour. They rank low, and frames are slow to read, so the model picks a few."""
        if (key := (len(self), where)) not in self._found_grey:
            self._found_grey = {
                key: any(map(is_grey, self.store.nearest(described.prompts.greyness, GREY_PROBES, where)))
            }
        # Of the matches, it opens every still picture, but only the best one's frame.
        return self._found_grey[key] or any(is_grey(one) for one in matches if one.frame is None or one is matches[0])

    def _embedding(self, example: Exemplar) -> np.ndarray:
        if isinstance(example, int | np.integer | Match):
            return self.store.features([self.match(example).number])["embedding"][0]
        photo = example if isinstance(example, Image.Image) else load_image(Path(example))
        return self.model.embed_images([photo])["embedding"][0]

    def _nearest(self, query: Query, direction: np.ndarray, top_k: int, stages: list[Stage]) -> list[Match]:
        """Fetches enough sightings for the stages and for `top_k` matches, without the people in `query.unlike`."""
        refused = {self.match(one).track_key for one in query.unlike if isinstance(one, int | np.integer | Match)}
        is_rescored = any(stage.takes_all_fetched for stage in stages)  # then each sighting more costs time
        least = top_k if is_rescored else SIGHTINGS_EACH * (top_k + len(refused))
        size = max([least, *(stage.shortlist for stage in stages)])
        while True:  # sightings of one track use up places, so more may be needed than matches
            found = self.store.nearest(direction, size, query.filter)
            wanted = [match for match in found if match.track_key not in refused]
            if len(_distinct(wanted, query)) >= top_k or len(found) < size:
                return wanted
            size *= 4

    def _reranked(
        self, matches: list[Match], stage: Stage, described: Description, weights: Blend | None
    ) -> list[Match]:
        """Orders the stage's shortlist by its scores. The other matches stay behind it."""
        best = matches if stage.takes_all_fetched else matches[: stage.shortlist]
        rest = matches[len(best) :]
        scored, vectors = [], []
        for part in chunks(best, RESCORED_AT_ONCE):
            features = self.store.features([match.number for match in part])
            so_far = np.array([match.score for match in part])
            candidates = Candidates(described.understood.wanted, described.text, features, map(_picture, part), so_far)
            scored.append(stage.rerank(candidates))
            vectors.append(features["embedding"])
        scores = np.concatenate(scored)

        if stage.replaces_scores:  # they are for the bare sentence, so the rest of the query is added again
            embeddings = np.concatenate(vectors)
            # A re-ranker of one's own may score on any scale, and a negation has to count on that one.
            scale = scores.std() / ((embeddings @ described.vector).std() + 1e-9) if self.reranker else 1
            scores = scores + scale * described.correction(embeddings)
            if weights:
                scores = weights.text_weight * scores + embeddings @ weights.examples
            if rest and (excess := rest[0].score - float(scores.min())) > 0:
                rest = [replace(match, score=match.score - excess) for match in rest]
        best = [replace(match, score=score) for match, score in zip(best, scores.tolist(), strict=True)]
        return sorted(best, key=lambda match: -match.score) + rest

    def _warnings(self, query: Query, understood: Understood, matches: list[Match]) -> list[str]:
        found = understood.warnings()
        if self.model.tokenizer.count_cut([understood.wanted], self.model.max_length):
            found.append(f"The model reads {self.model.max_length} tokens, so the query's end was cut off.")
        if words := self.model.tokenizer.unknown_words(understood.wanted):
            found.append(f"The model does not know these words, so they cannot guide it: {', '.join(words[:10])}.")
        if query.filter.spans and (guessed := self.store.files_where("time_source = 'guess' LIMIT 1")):
            found.append(
                f"The times of some files, such as {guessed[0].name.decode(errors='replace')!r}, are only guesses, so "
                "the time filter may hide someone in them."
            )
        if not matches:
            cause = "Nothing in the index passes the filters." if query.filter != Filter() else "Nobody else is left."
            found.append(cause if len(self) else "The index is empty.")
        return found


def _distinct(found: list[Match], query: Query) -> list[Match]:
    """Keeps the first sighting of each track, unless the query wants them all."""
    matches: dict[int, Match] = {}
    for match in found:
        matches.setdefault(match.number if query.every_sighting else match.track_key, match)
    return list(matches.values())


def _as_list(examples: Exemplar | Sequence[Exemplar]) -> list[Exemplar]:
    is_one = isinstance(examples, int | np.integer | Match | str | os.PathLike | Image.Image)
    return [examples] if is_one else list(examples)  # type: ignore[arg-type, list-item]


def _picture(match: Match, blank: str = "grey") -> Image.Image:
    """Reads a match's picture. For a file that is gone it gives a blank one, which shows nobody and so ranks low."""
    try:
        return read_picture(match)
    except UserError:
        return Image.new("RGB", (8, 16), blank)


def _is_grey(match: Match, known: dict[int, bool]) -> bool:
    """Whether a match's picture has no colour, apart from a faint and even tint. One that is gone does not count.

    `known` holds the answers by number, so that one search opens each picture only once.
    """
    if match.number not in known:
        chroma = np.asarray(_picture(match, blank="red").resize((32, 64)).convert("YCbCr"))[..., 1:] - 128.0
        tint = np.median(chroma, (0, 1))
        known[match.number] = bool(abs(tint).max() <= 16 and np.quantile(abs(chroma - tint), 0.99) <= 2)
    return known[match.number]
