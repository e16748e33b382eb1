"""Captions composed from the attributes that a model which compares images with text is sure of."""

import random
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.special import softmax

from tbps.datasets.sentences import Seen, caption_from
from tbps.datasets.words import BASIC_COLOURS

# Scores are in units of their spread over all the phrases, so that one temperature suits every model.
TEMPERATURE = 0.25
SURE = 0.6  # the least probability of an attribute that is written down


class Question(NamedTuple):
    """One part of a person. A phrase is scored for each pair of a kind and a colour."""

    phrase: str
    kinds: tuple[str, ...]
    colours: tuple[str, ...] = ("",)
    otherwise: tuple[str, ...] = ()  # phrases that say that there is none
    is_low: bool = False  # its colour is judged in the lower half of the image, or the model would repeat the top's


QUESTIONS = {
    "top": Question(
        "a person wearing a {colour} {kind}", ("t-shirt", "shirt", "jacket", "tank top", "dress"), BASIC_COLOURS
    ),
    "pattern": Question("a person wearing a {kind} top", ("striped", "plaid", "printed"), otherwise=("a plain top",)),
    "bottom": Question(
        "a person wearing {colour} {kind}", ("pants", "jeans", "shorts", "skirt"), BASIC_COLOURS, is_low=True
    ),
    "shoes": Question(
        "a person wearing {colour} {kind}",
        ("shoes", "sandals"),
        ("black", "white", "gray", "brown", "red", "blue"),
        is_low=True,
    ),
    "hair": Question("a person with {kind} {colour} hair", ("short", "long"), ("dark", "blond", "gray")),
    "bag": Question(
        "a person carrying a {colour} {kind}",
        ("backpack", "shoulder bag", "handbag"),
        ("black", "white", "red", "blue", "brown"),
        otherwise=("empty hands", "arms at their sides"),
    ),
}


def phrases(question: Question) -> list[str]:
    """The texts that the model chooses between."""
    pairs = product(question.kinds, question.colours)
    found = [question.phrase.format(kind=kind, colour=colour) for kind, colour in pairs]
    return [f"{text}." for text in (*found, *(f"a person with {text}" for text in question.otherwise))]


def answer(question: Question, scores: np.ndarray) -> Seen:
    """The kind and the colour, each if it is sure enough. `scores` are one image's, for the question's `phrases`."""
    kinds, colours = len(question.kinds), len(question.colours)
    logits = scores / TEMPERATURE
    logits[: kinds * colours] -= np.log(colours) if question.otherwise else 0  # or many colours would outvote "none"
    chances = softmax(logits)[: kinds * colours].reshape(kinds, colours)
    kind, colour = (
        names[totals.argmax()] if totals.max() >= SURE else ""
        for names, totals in ((question.kinds, chances.sum(1)), (question.colours, chances.sum(0)))
    )
    return Seen(kind, colour)


def combine(whole: dict[str, Seen], lower_half: dict[str, Seen]) -> dict[str, Seen]:
    """A person's attributes, from the answers for two views of them."""
    seen = {
        part: found._replace(colour=lower_half[part].colour) if QUESTIONS[part].is_low else found
        for part, found in whole.items()
    }
    top, bottom, bag = seen["top"], seen["bottom"], seen["bag"]
    if top.kind == "dress" and bottom.colour not in ("", top.colour):  # two colours are two garments
        seen["top"] = top._replace(kind="")
    if bag.colour == top.colour:  # more often the top's colour than the bag's
        seen["bag"] = bag._replace(colour="")
    return seen


class AttributeCaptioner:
    """See `Captioner`. It encodes each image and its lower half once, however many captions it writes."""

    def __init__(self, model: Any, name: str) -> None:
        """`model` is what `load_model` gives."""
        self.model, self.name, self.batch_size = model, name, model.batch_size
        texts = [phrases(question) for question in QUESTIONS.values()]
        self._ends = np.cumsum([len(own) for own in texts])[:-1]
        self._texts = model.encode_texts([text for own in texts for text in own])

    def attributes(self, images: Sequence[Image.Image]) -> list[dict[str, Seen]]:
        """For each image, the answer to each of the `QUESTIONS`."""
        halves = [image.crop((0, image.height // 2, image.width, image.height)) for image in images]
        return list(map(combine, self._answers(images), self._answers(halves)))

    def _answers(self, images: Sequence[Image.Image]) -> list[dict[str, Seen]]:
        stored = self.model.encode_images(images)
        for name in self.model.unstored:  # a cross-encoder would take minutes for so many phrases
            del stored[name]
        scores = np.asarray(self.model.score(self._texts, stored), np.float64).T
        scores = scores / (scores.std(1, keepdims=True) + 1e-12)
        return [
            {part: answer(QUESTIONS[part], own) for part, own in zip(QUESTIONS, np.split(row, self._ends), strict=True)}
            for row in scores
        ]

    def describe(self, images: Sequence[Image.Image], count: int, seed: int) -> list[list[str]]:
        """For each image, `count` wordings of its attributes."""
        generator = random.Random(seed)
        return [[caption_from(seen, generator) for _ in range(count)] for seen in self.attributes(images)]
