"""Tests whether a model reads a whole sentence: its negations, and which colour belongs to which garment.

Rank-1 hardly shows either. A data set with attributes says who is a right answer to such a query, and who is not.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tbps.datasets.words import ATTRIBUTES, OTHER, THINGS, Person
from tbps.evaluation.evaluator import ScoredSplit
from tbps.inference.encoder import Arrays, BaseEncoder, as_array
from tbps.inference.language.description import Description, Prompts
from tbps.utils.results import ReadingScore

LEAST_PEOPLE = 5  # on each side of a query
TOP_COLOURS = [colour for colour in ATTRIBUTES["top_colour"] if colour != OTHER]
BOTTOM_COLOURS = [colour for colour in ATTRIBUTES["bottom_colour"] if colour != OTHER]


class Probe(NamedTuple):
    """A sentence, and which images are right and wrong answers to it. The others do not count."""

    sentence: str
    right: np.ndarray
    wrong: np.ndarray


def auc(right: np.ndarray, wrong: np.ndarray) -> float:
    """Gives the chance that a right answer scores above a wrong one. A tie counts half."""
    below = [np.searchsorted(np.sort(wrong), right, side) for side in ("left", "right")]  # without ties, and with them
    return float(np.mean(below) / len(wrong))


def probes(people: Sequence[Person]) -> Iterator[tuple[str, list[Probe]]]:
    """Yields each query with its kind. An outfit has two probes, one in each direction."""
    has = {name: np.array([person[name] for person in people]) for name in ATTRIBUTES}
    top = has["top_colour"]
    bottom = has["bottom_colour"]
    for thing, (name, *_) in THINGS.items():
        sentence = f"someone who doesn't have a {name}"
        yield "negated_things", [Probe(sentence, has[thing] == "no", has[thing] == "yes")]
    for worn, colours, garment in ((top, TOP_COLOURS, "a {} top"), (bottom, BOTTOM_COLOURS, "{} trousers")):
        for colour in colours:
            sentence = f"a pedestrian who is not wearing {garment.format(colour)}"
            yield "negated_colours", [Probe(sentence, worn != colour, worn == colour)]
    for one, other in combinations([colour for colour in TOP_COLOURS if colour in BOTTOM_COLOURS], 2):
        outfit = (top == one) & (bottom == other)
        reverse = (top == other) & (bottom == one)
        wearing = "someone dressed in a {} top with {} trousers".format
        yield "binding", [Probe(wearing(one, other), outfit, reverse), Probe(wearing(other, one), reverse, outfit)]


def reading_scores(
    model: BaseEncoder, images: Arrays, people: Sequence[Person], identities: np.ndarray
) -> dict[str, ReadingScore]:
    """Gives the mean AUC of each kind of query. An outfit counts by its worse direction.

    `people` and `identities` have an entry for each of the `images`.
    """
    prompts = Prompts(model)

    def aucs(probe: Probe) -> list[float]:
        described = Description(probe.sentence, model, prompts, model.checks_outfits)
        as_written = model.rescore(model.embed_texts([probe.sentence]), images)
        in_search = model.rescore(described.text, images) + described.correction(images["embedding"])
        return [auc(scores[probe.right], scores[probe.wrong]) for scores in (as_written, in_search)]

    found: dict[str, dict[str, list[float]]] = {}
    for kind, own in probes(people):
        if min(len(np.unique(identities[side])) for side in (own[0].right, own[0].wrong)) >= LEAST_PEOPLE:
            found.setdefault(kind, {})[own[0].sentence] = np.min([aucs(probe) for probe in own], 0).tolist()
    means = {kind: np.mean(list(queries.values()), 0).tolist() for kind, queries in found.items()}
    return {kind: {"as_written": means[kind][0], "in_search": means[kind][1], "queries": found[kind]} for kind in found}


def add_reading(scored: ScoredSplit, model: BaseEncoder) -> None:
    """Adds `reading` to the result, if the data set has attributes and enough people."""
    split = scored.split
    if split.attributes:
        images = {name: as_array(rows) for name, rows in scored.table.images.items() if name not in model.unstored}
        people = [split.attributes[image] for image in split.image_order]
        if found := reading_scores(model, images, people, split.photos.people[split.image_order]):
            scored.result["reading"] = found
