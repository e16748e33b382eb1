"""Finds the identities that are likely one person, in a data set whose ids cannot say so."""

from contextlib import suppress

import numpy as np

from tbps.datasets.annotations import Annotations
from tbps.datasets.images import load_image
from tbps.datasets.looks import BANDS, LEVELS, clothes_histogram
from tbps.utils.errors import UnreadableImage
from tbps.utils.logs import progress

ALIKE = 0.05  # a squared Hellinger distance. On Market-1501, one pair of different people in a thousand is then grouped
NEIGHBOURS = 5  # tracks. One that is so near in time is often the same walk, so twice that distance will do
COMPARED_AT_ONCE = 5000  # identities, in the order of their images' paths
IMAGES_EACH = 4


def may_repeat_people(annotations: Annotations) -> bool:
    """Whether its ids are tracks, or it has none."""
    table = annotations.table
    has_no_ids = len(table.names) == len(table) and table.names[table.identities[0]] == table.paths[0]
    return annotations.are_tracks or has_no_ids


def first_images(annotations: Annotations) -> np.ndarray:
    """For each identity, the place of its first image in the order of the paths. For tracks, that is their time."""
    table = annotations.table
    first = np.full(len(table.names), len(table))
    np.minimum.at(first, table.identities, table.paths.ranks()[0])
    return first


def likely_repeats(annotations: Annotations) -> np.ndarray:
    """A label for each identity. Those with the same label wear the same colours."""
    from scipy.cluster.hierarchy import fcluster, linkage

    table, in_order = annotations.table, np.argsort(first_images(annotations))
    by_person, ends = np.argsort(table.identities, kind="stable"), np.cumsum(np.bincount(table.identities))
    images, labels = np.split(by_person, ends[:-1]), np.arange(len(table.names))
    for start in progress(range(0, len(labels), COMPARED_AT_ONCE), "Looking for repeats"):
        if len(people := in_order[start : start + COMPARED_AT_ONCE]) > 1:
            roots = np.sqrt([_clothes(annotations, images[person]) for person in people], dtype=np.float32)
            one, other = np.triu_indices(len(people), 1)
            distances = (1 - roots @ roots.T)[one, other].clip(0)
            distances[annotations.are_tracks & (other - one <= NEIGHBOURS)] /= 2
            clusters = fcluster(tree := linkage(distances, "average"), _limit(tree[:, 2]), "distance")
            labels[people] = people[np.unique(clusters, return_index=True)[1]][clusters - 1]
    return labels


def _limit(heights: np.ndarray) -> float:
    """Where a few people come back often, the distances have a clear gap, and the groups end there."""
    return max([ALIKE, *heights[:-1][(heights[:-1] < 3 * ALIKE) & (heights[1:] > 2 * heights[:-1])]])


def _clothes(annotations: Annotations, rows: np.ndarray) -> np.ndarray:
    found = []
    for path in sorted(annotations.table.paths.take(rows))[:IMAGES_EACH]:
        with suppress(UnreadableImage):  # the check of the images reports it
            found.append(clothes_histogram(load_image(annotations.image_root / path, enough=(64, 64))))
    return np.mean(found, 0) if found else np.zeros(BANDS * LEVELS**3)
