"""The second stages of a ranking: better scores, for just the images that one dot product ranks highest.

A search, `tbps test` and whole frames all take their stages from `second_stages`, so that `test --shortlist N` measures
what `search --shortlist N` does.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from tbps.inference.encoder import Array, BaseEncoder, as_array

# How many of a search's best matches each stage gets, unless the model or the user says so:
FULL_SCORE_SHORTLIST = 2000
OUTFIT_SHORTLIST = 500
SECOND_LOOK_SHORTLIST = 20
RESCORED_AT_ONCE = 4096

LOOK_ALIKES = 20
LOOK_ALIKE_SHARE = 0.4
LOOK_ALIKE_SHARPNESS = 10.0


@dataclass(frozen=True)
class Candidates(Generic[Array]):
    """A sentence, and the images that rank highest for it so far. In a search, the features are NumPy arrays."""

    sentence: str  # without its negations, which the search applies itself
    text: dict[str, Array]  # the sentence's features by the index's model, with one row
    images: dict[str, Array]  # the images' features, as the index holds them
    pictures: Iterable[Image.Image]  # each is read from its file only when it is taken
    scores: np.ndarray = field(default_factory=lambda: np.empty(0))  # by the stages before


@runtime_checkable
class Reranker(Protocol):
    """A second stage of your own, for a search."""

    @property
    def shortlist(self) -> int:
        """How many candidates it wants."""

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """Gives a score for each candidate. Higher is better."""


@dataclass(frozen=True)
class OtherModel:
    """Makes a `Reranker` of any model. It reads the sentence and looks at the pictures itself."""

    model: BaseEncoder
    shortlist: int = 50

    def rerank(self, candidates: Candidates) -> np.ndarray:
        """Gives that model's score for each candidate."""
        images = self.model.embed_images(list(candidates.pictures))
        return self.model.rescore(self.model.embed_texts([candidates.sentence]), images)


@dataclass(frozen=True)
class Stage:
    """One pass over the `shortlist` best images, which gives them new scores."""

    rerank: Callable[[Candidates], np.ndarray]
    shortlist: int  # 0 stands for every image
    takes_all_fetched: bool = False  # if a search has fetched more than the shortlist
    replaces_scores: bool = True  # or else it only mixes the earlier ones, and stays within their range


def second_stages(
    model: BaseEncoder,
    shortlist: int | None = None,
    reranker: Reranker | None = None,
    *,
    has_outfit: bool = False,
    in_index: bool = False,
) -> list[Stage]:
    """Lists the stages that follow the dot product, in their order. `shortlist` and `reranker` are the user's.

    `has_outfit` says that the sentence gives colours for both top and trousers. A search then penalises swapped colours
    after each stage that `replaces_scores`.
    `in_index` says that the images' features come from an index, which lacks the model's `unstored` ones.
    """

    def full_score(candidates: Candidates) -> np.ndarray:
        return model.rescore(candidates.text, candidates.images)

    def second_look(candidates: Candidates) -> np.ndarray:
        return model.rescore(candidates.text, model.embed_images(list(candidates.pictures)) | candidates.images)

    def look_alikes(candidates: Candidates) -> np.ndarray:
        return with_look_alikes(candidates.scores, as_array(candidates.images["embedding"]))

    stages = []
    if reranker:
        stages.append(Stage(reranker.rerank, shortlist or reranker.shortlist, takes_all_fetched=True))
    elif model.unstored and in_index:  # a cross-encoder. Encoding pictures is slow, so its shortlist does not grow
        if has_outfit:
            stages.append(Stage(full_score, OUTFIT_SHORTLIST, takes_all_fetched=True))
        stages.append(Stage(second_look, shortlist or model.shortlist or SECOND_LOOK_SHORTLIST))
    elif model.rescores:  # such as NAFS, with its local score
        default = FULL_SCORE_SHORTLIST if in_index else 0
        stages.append(Stage(full_score, shortlist or model.shortlist or default, takes_all_fetched=True))
    elif has_outfit:  # this only repeats the dot product, to which a search then adds `Description.correction`
        stages.append(Stage(full_score, shortlist or OUTFIT_SHORTLIST, takes_all_fetched=True))
    if model.look_alikes:
        stages.append(Stage(look_alikes, LOOK_ALIKES, replaces_scores=False))
    return stages


def with_look_alikes(scores: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """Mixes each image's score with those of the images that look most like it.

    A person who is seen well once then rises with their other pictures. No score leaves the range that these had.
    """
    if len(scores) < 3:  # two would just swap a share of their scores
        return scores
    own = embeddings - embeddings.mean(0)  # what they all share says nothing of who is who
    own /= np.linalg.norm(own, axis=1, keepdims=True) + 1e-9
    weights = np.exp(LOOK_ALIKE_SHARPNESS * own @ own.T) * (1 - np.eye(len(own)))
    return scores + LOOK_ALIKE_SHARE * (weights @ scores / weights.sum(1) - scores)


def rerank_in_place(
    scores: np.ndarray, stages: Sequence[Stage], text: dict[str, Array], images: dict[str, Array]
) -> None:
    """Passes one caption's `scores` against a whole gallery through the stages. All of its features are at hand."""

    def candidates(places: np.ndarray) -> Candidates:
        features = {name: rows[places] for name, rows in images.items()}  # type: ignore[index]
        return Candidates("", text, features, (), scores[places])

    for stage in stages:
        size = min(stage.shortlist or len(scores), len(scores))
        best = np.sort(np.argpartition(scores, -size)[-size:])
        parts = np.split(best, range(RESCORED_AT_ONCE, size, RESCORED_AT_ONCE))
        rescored = np.concatenate([stage.rerank(candidates(part)) for part in parts])
        if stage.replaces_scores and stage is stages[-1]:  # the other images keep their order, behind the shortlist
            scores += rescored.min() - scores.max() - 1
        elif stage.replaces_scores:  # the next stage mixes their scores in, so as in a search they fall no further
            scores -= max(0, np.delete(scores, best).max(initial=-np.inf) - rescored.min())
        scores[best] = rescored
