"""Tells which matches of one search are likely the same person. Nothing of that is stored."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from tbps.footage.names import series_of
from tbps.search.records import Match
from tbps.search.stores.store import Store

SAMPLED_ROWS = 512
LEAST_LIKENESS = 0.3
MOST_MATCHES = 200  # those further down are not grouped


def with_visits(store: Store, matches: list[Match]) -> list[Match]:
    """Gives the matches in footage their `likely_same_as`. A track counts by the mean of its sightings."""
    if len(matches) < 2 or not matches[0].box:
        return matches
    best = matches[:MOST_MATCHES]
    tracks = [[one.number for one in store.track_of(match.number) or [match]] for match in best]
    embeddings = store.features(list(chain(*tracks)))["embedding"]
    ends = np.cumsum([len(track) for track in tracks])
    means = np.array([rows.mean(0) for rows in np.split(embeddings, ends[:-1])])
    return grouped(best, means, store.sample(SAMPLED_ROWS)) + matches[len(best) :]


def grouped(matches: Sequence[Match], embeddings: np.ndarray, sample: np.ndarray) -> list[Match]:
    """Puts each match into the group of better matches whose every member it is most like (complete linkage).

    The likeness is a cosine, without what all the index's people share. `sample` holds some of their embeddings.
    """
    centred = embeddings - sample.mean(0)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6
    likeness = np.where(_are_two_people(matches), -1, centred @ centred.T)
    people = np.array([match.track_key for match in matches])
    likeness[people[:, None] == people] = 1
    leaders = np.arange(len(matches))  # each match's group, named by its best member
    for row in range(1, len(matches)):
        # At each leader's place, this match's least likeness to any member of that group.
        least = np.where(leaders[:row] == np.arange(row), 1.0, -1.0)
        np.minimum.at(least, leaders[:row], likeness[row, :row])
        if least.max() >= LEAST_LIKENESS:
            leaders[row] = least.argmax()
    return [
        replace(match, likely_same_as=matches[leader].number) if matches[leader] is not match else match
        for match, leader in zip(matches, leaders.tolist(), strict=True)
    ]


def _are_two_people(matches: Sequence[Match]) -> np.ndarray:
    """Tells for each pair whether one camera saw both at once. A still picture counts as a camera of its own."""
    names = [one.path if one.track is None else series_of(one.path) for one in matches]
    cameras = np.unique(names, return_inverse=True)[1]
    starts = np.array([(one.seen_from or one.taken).timestamp() for one in matches])
    ends = np.array([(one.seen_to or one.taken).timestamp() for one in matches])
    return (cameras[:, None] == cameras) & (starts[:, None] <= ends) & (starts <= ends[:, None])
