"""Makes the splits that a data set lacks, by identity."""

import hashlib
import random
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tbps.datasets.annotations import Annotations
from tbps.datasets.images import BANDS, LEVELS, clothes_histogram, load_image
from tbps.datasets.record_table import SPLIT_CODES, RecordTable
from tbps.settings import Settings
from tbps.utils.errors import UnreadableImage, UserError
from tbps.utils.logs import progress

MadeSplits = dict[str, str]  # image path to split


def hold_out(annotations: Annotations, settings: Settings) -> tuple[Annotations, RecordTable]:
    """Makes val and test for a file with no splits, or val from the training identities, where they are needed.

    Also gives the records whose split has been made.
    """
    table, unsplit = annotations.table, annotations.has("")
    wanted = ["test"] if unsplit else []
    if settings.select_on == "val" and not annotations.has("val"):
        wanted.append("val")
    if not wanted:
        return annotations, table[:0]
    pool = np.flatnonzero((table if unsplit else annotations.table_of("train")).has_identity())
    # A seeded hash orders them the same on every machine, whatever the file's order.
    hashes = (hashlib.sha256(f"{settings.split_seed} {name!a}".encode()).digest() for name in table.names.take(pool))
    order, size = (
        np.fromiter(hashes, "S8", len(pool)).view(">u8").argsort(),
        max(1, round(settings.holdout * len(pool))),
    )
    if unsplit and settings.group_repeats and may_repeat_people(annotations):
        drawn = _whole_groups(_in_turn(annotations, pool[order], settings.split_seed), size, len(wanted))
    else:
        drawn = [pool[order[n * size : (n + 1) * size]] for n in range(len(wanted))]
    if sum(map(len, drawn)) >= len(pool) or not all(map(len, drawn)):
        raise UserError(
            f"{annotations.files} has {len(pool)} identities to train on: too few, or too much alike, to hold out "
            f"{' and '.join(wanted)} ones. Add more, or give the splits yourself and use --select_on last."
        )
    split_of = np.full(len(table.names), SPLIT_CODES.index("train") if unsplit else -1, np.int8)
    for split, people in zip(wanted, drawn, strict=True):
        split_of[people] = SPLIT_CODES.index(split)
    made = split_of[table.identities]
    table = replace(table, splits=np.where(made < 0, table.splits, made))
    return replace(annotations, records=table), table.where(made >= 0)


def _in_turn(annotations: Annotations, shuffled: np.ndarray, seed: int) -> list[np.ndarray]:
    """The identities in groups of likely repeats. Tracks come in the order of time, from a seeded place on."""
    labels = likely_repeats(annotations)
    members = defaultdict(list)
    for identity in shuffled:
        members[labels[identity]].append(identity)
    groups = [np.array(group) for group in members.values()]
    if not annotations.are_tracks:
        return groups
    first = first_images(annotations)
    groups.sort(key=lambda group: np.median(first[group]))
    start = random.Random(seed).randrange(len(groups))
    return groups[start:] + groups[:start]


def _whole_groups(groups: list[np.ndarray], size: int, splits: int) -> list[np.ndarray]:
    """For each split, the next groups up to about `size` identities. One that is far too large stays in training."""
    largest = max(2 * size, sorted(map(len, groups))[min(splits, len(groups)) - 1])
    waiting, drawn = deque(group for group in groups if len(group) <= largest), []
    for later in reversed(range(splits)):
        taken: list[int] = []
        while len(taken) < size and len(waiting) > later:
            taken += waiting.popleft().tolist()
        drawn.append(np.array(taken, int))
    return drawn


def apply_splits(annotations: Annotations, made: MadeSplits, unseen: str = "test") -> Annotations:
    """Moves each identity that has an image in `made` to that split. Others with no split go to `unseen`."""
    table = annotations.table
    split_of = np.full(len(table.names), -1, np.int8)
    if made:
        movable = table.where(table.is_in("", "train"))
        for path, identity in zip(movable.paths, movable.identities, strict=True):
            if path in made:
                split_of[identity] = SPLIT_CODES.index(made[path])
    moved, kept = split_of[table.identities], np.where(table.is_in(""), SPLIT_CODES.index(unseen), table.splits)
    return replace(annotations, records=replace(table, splits=np.where(moved < 0, kept, moved).astype(np.int8)))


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
