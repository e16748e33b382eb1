"""What a search asks for: a sentence, examples of who is wanted, and examples of who is not."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from tbps.inference.language.negation import understand
from tbps.search.records import Filter, Match
from tbps.utils import PathLike, UserError, limits

# Beside the sentence's weight of 1:
LIKE_WEIGHT = 0.7
UNLIKE_WEIGHT = 0.1
WHITENING_RIDGE = 3.0  # in mean eigenvalues

Order = Literal["score", "time"]
Exemplar = int | Match | PathLike | Image.Image  # an earlier match or its number, or a photo of one person


class Query(NamedTuple):
    """Everything that decides a ranking."""

    text: str = ""
    like: Sequence[Exemplar] = ()
    unlike: Sequence[Exemplar] = ()
    filter: Filter = Filter()
    every_sighting: bool = False


class Answer(NamedTuple):
    """The matches, best first, and what the user should know about them."""

    matches: list[Match]
    warnings: list[str]
    understood: str = ""  # how the sentence was read, if that is not as it was typed

    def nobody_fits(self) -> str:
        """Gives the warning to show above the matches if none of them fits, and otherwise ""."""
        if not self.matches or any(match.fits is not False for match in self.matches):
            return ""
        return "None of these matches fits the description. They are only the closest."

    def note(self) -> str:
        """Says all that a reader has to know before they look at the matches."""
        understood = self.understood and f"Understood as: {self.understood}."
        return " ".join(filter(None, [self.nobody_fits(), understood, *self.warnings]))


def check_query(text: str, top_k: int, *, likes: int = 0, unlikes: int = 0) -> None:
    """Refuses a query that cannot be answered, before any model is loaded. `likes` and `unlikes` count its examples."""
    if not text.strip() and not likes:
        raise UserError("The query is blank. Describe the person, such as: a woman in a red coat.")
    if len(text) > limits.QUERY_CHARACTERS:
        raise UserError(f"The query is longer than the limit of {limits.QUERY_CHARACTERS:,} characters. Shorten it.")
    if len(understand(text).unwanted) > limits.QUERY_NEGATIONS:
        raise UserError(f"The query rules out more things than the limit of {limits.QUERY_NEGATIONS}. Drop some.")
    if likes + unlikes > limits.QUERY_EXAMPLES:
        raise UserError(f"The query has more examples than the limit of {limits.QUERY_EXAMPLES}. Drop some.")
    if top_k < 1:
        raise UserError(f"top_k is {top_k}. Ask for at least 1.")


class Blend(NamedTuple):
    """An item's score is `text_weight` times its score for the sentence, plus its dot product with `examples`."""

    text_weight: np.float32
    examples: np.ndarray


def blend(
    text: np.ndarray | None, likes: Sequence[np.ndarray], unlikes: Sequence[np.ndarray], sample: np.ndarray
) -> Blend:
    """Weighs the parts of a query against each other. `sample` holds some of the index's embeddings.

    Cosines between two pictures vary several times as much as those between a sentence and a picture. So each part is
    divided by the spread of its cosines over the index, or the examples would drown the sentence.
    """

    def spread(direction: np.ndarray) -> float:
        return max(float((sample @ direction).std()), 1e-3) if len(sample) > 2 else 1.0

    if text is not None and likes and len(sample) > 2:
        likes = [_whitened(np.mean(likes, 0), sample)]
    means = [(np.mean(one, 0), weight) for one, weight in ((likes, LIKE_WEIGHT), (unlikes, -UNLIKE_WEIGHT)) if one]
    weights = [weight / spread(mean) for mean, weight in means]
    text_weight = 0 if text is None else 1 / spread(text)
    total = text_weight + sum(map(abs, weights))  # a score is then a weighted mean of cosines
    examples = np.sum([weight / total * mean for (mean, _), weight in zip(means, weights, strict=True)], 0)
    return Blend(np.float32(text_weight / total), examples)


def _whitened(example: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Gives the direction that tells an example from the rest. What many pictures share, as a camera's look, fades."""
    rows = sample - sample.mean(0)
    own = example - sample.mean(0)
    gram = rows @ rows.T + (WHITENING_RIDGE * np.square(rows).sum(1).mean() + 1e-9) * np.eye(len(rows))
    own -= np.linalg.solve(gram, rows @ own) @ rows  # the inverse covariance times `own`, by Woodbury's identity
    return own / (np.linalg.norm(own) + 1e-9)
