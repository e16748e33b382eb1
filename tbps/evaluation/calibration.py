"""Fits the limits of a model's verdicts, to the first matches in small galleries of which half lack the person."""

import numpy as np

from tbps.evaluation.evaluator import ScoredSplit
from tbps.inference.encoder import BaseEncoder, as_array, as_arrays
from tbps.inference.language.description import NAMED_MARGIN, Description, Limits, Prompts
from tbps.utils import distributed

DESCRIPTIONS = 2000  # about so many are used
GALLERIES = (4, 20)  # for each description, and the pictures in each
LEAST_RIGHT_MATCHES = 150
REFUSED = 0.035  # the share of right matches that may be said not to fit. On new data it should stay below 5%


def fitted_limits(scored: ScoredSplit, model: BaseEncoder) -> Limits:
    """Fits limits to a split that the model has just scored. If that is too small, they are the cautious ones."""
    mine = _first_matches(scored, model) if scored.table.height >= LEAST_RIGHT_MATCHES else []
    searches = np.array([row for share in distributed.gather_objects(mine) for row in share])
    if sum(search[0] for search in searches) < LEAST_RIGHT_MATCHES:
        return Limits()
    is_right, worst, evidence = searches[:, 0] > 0, searches[:, 1], searches[:, 2:]
    weights = np.linalg.lstsq(evidence - evidence.mean(0), is_right - is_right.mean())[0]  # Fisher's discriminant
    whole = evidence @ weights
    named = worst > NAMED_MARGIN
    spared = float(np.quantile(np.where(named, whole, whole.max())[is_right], REFUSED))
    fails_below = min(spared, -_reliable_above(-whole[named], ~is_right[named], precision=0.93))
    margin = max(float(np.quantile(worst[is_right], 1 - REFUSED / 2)), Limits().margin / 2)
    return Limits(margin, weights.tolist(), _reliable_above(whole, is_right, precision=0.9), fails_below)


def _first_matches(scored: ScoredSplit, model: BaseEncoder) -> list[np.ndarray]:
    """Gives a row for each of this process's searches: whether it found the person, the worst margin, the evidence."""
    split, table = scored.split, scored.table
    images = as_array(table.images["embedding"])
    people = split.image_labels[split.image_order]
    prompts = Prompts(model)
    found: list[np.ndarray] = []
    for row in (row for span in distributed.my_share(table.spans) for row in span[:: table.height // DESCRIPTIONS + 1]):
        pair = split.caption_order[row]
        described = Description(split.captions[pair], model, prompts, False, as_arrays(table.caption(row)))
        is_own = people == split.labels[pair]
        if described.is_full and not is_own.all():
            generator = np.random.default_rng(row)
            galleries = generator.choice(np.flatnonzero(~is_own), GALLERIES)
            galleries[::2, 0] = generator.choice(np.flatnonzero(is_own), len(galleries) // 2)
            firsts = galleries[range(len(galleries)), (images[galleries] @ described.vector).argmax(1)]
            margins, evidence = described.evidence(images[firsts])
            found += [*np.column_stack([is_own[firsts], margins.max(1, initial=0), evidence])]
    return found


def _reliable_above(scores: np.ndarray, holds: np.ndarray, precision: float) -> float:
    """Finds the lowest limit above which a statement `holds` so often. If there is none, it is out of reach."""
    order = np.argsort(-scores)
    share = holds[order].cumsum() / np.arange(2, len(order) + 2)  # as if one more had been wrong
    return float(scores[order][share >= precision].min(initial=1e9))
