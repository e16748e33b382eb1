"""Makes the splits that a data set lacks, by identity. Identities that are likely one person stay together."""

import hashlib
import random
from collections import defaultdict, deque
from dataclasses import replace
from itertools import chain
from unicodedata import normalize

import numpy as np

from tbps.datasets.annotations import Annotations
from tbps.datasets.images import BANDS, LEVELS, clothes_histogram, load_image
from tbps.datasets.records import SPLIT_CODES, RecordTable
from tbps.datasets.scan import scan_images
from tbps.settings import Settings
from tbps.utils import UserError

ALIKE = 0.05  # a squared Hellinger distance. On Market-1501, one pair of different people in a thousand is then grouped
NEIGHBOURS = 5  # tracks. One that is so near in time is often the same walk, so twice that distance will do
COMPARED_AT_ONCE = 5000  # identities, in the order of their images' paths
IMAGES_EACH = 4  # of an identity, from which its clothes are known

MadeSplits = dict[str, str]  # image path to split


def hold_out(annotations: Annotations, settings: Settings) -> tuple[Annotations, RecordTable]:
    """Makes val and test for a file with no splits, or val from the training identities, where they are needed.

    Also gives the records whose split has been made.
    """
    records = annotations.records
    is_unsplit = annotations.has("")
    wanted = ["test"] if is_unsplit else []
    if settings.select_on == "val" and not annotations.has("val"):
        wanted.append("val")
    if not wanted:
        return annotations, RecordTable.of([])

    pool = np.flatnonzero((records if is_unsplit else annotations.table_of("train")).has_identity())
    # A seeded hash orders them the same on every machine, whatever the file's order.
    hashes = (hashlib.sha256(f"{settings.split_seed} {name!a}".encode()).digest() for name in records.names.take(pool))
    shuffled = pool[np.fromiter(hashes, "S8", len(pool)).view(">u8").argsort()]
    size = max(1, round(settings.holdout * len(pool)))
    if is_unsplit and settings.group_repeats and _may_repeat_people(annotations):
        drawn = _draw_whole_groups(_groups_of_repeats(annotations, shuffled, settings.split_seed), size, len(wanted))
    else:
        drawn = [shuffled[n * size : (n + 1) * size] for n in range(len(wanted))]
    if sum(map(len, drawn)) >= len(pool) or not all(map(len, drawn)):
        raise UserError(
            f"{annotations.files} has {len(pool)} identities to train on: too few, or too much alike, to hold out "
            f"{' and '.join(wanted)} ones. Add more, or give the splits yourself and use --select_on last."
        )

    split_of = np.full(len(records.names), SPLIT_CODES.index("train") if is_unsplit else -1, np.int8)
    for split, people in zip(wanted, drawn, strict=True):
        split_of[people] = SPLIT_CODES.index(split)
    made = split_of[records.identities]
    records = replace(records, splits=np.where(made < 0, records.splits, made))
    return replace(annotations, records=records), records.where(made >= 0)


def apply_splits(annotations: Annotations, made: MadeSplits, unseen: str = "test") -> Annotations:
    """Moves each identity that has an image in `made` to that split. Others with no split go to `unseen`."""
    records = annotations.records
    split_of = np.full(len(records.names), -1, np.int8)
    if made:
        movable = records.where(records.is_in("", "train"))
        for path, identity in zip(movable.paths, movable.identities, strict=True):
            if path in made:
                split_of[identity] = SPLIT_CODES.index(made[path])
    moved = split_of[records.identities]
    unmoved = np.where(records.is_in(""), SPLIT_CODES.index(unseen), records.splits)
    return replace(annotations, records=replace(records, splits=np.where(moved < 0, unmoved, moved).astype(np.int8)))


def _may_repeat_people(annotations: Annotations) -> bool:
    """Says whether one person may have several ids: they are tracks, or there are none."""
    records = annotations.records
    # Without ids, each image is named by its path. The disk may since have respelled that path's accents.
    name, path = (normalize("NFC", text) for text in (records.names[records.identities[0]], records.paths[0]))
    return annotations.are_tracks or (len(records.names) == len(records) and name == path)


def _groups_of_repeats(annotations: Annotations, shuffled: np.ndarray, seed: int) -> list[np.ndarray]:
    """Groups the identities that are likely one person. Tracks come in the order of time, from a seeded place on."""
    records = annotations.records
    first_image = np.full(len(records.names), len(records))  # in the order of the paths; for tracks, that is their time
    np.minimum.at(first_image, records.identities, records.paths.ranks()[0])
    clusters = _cluster_by_clothes(annotations, np.argsort(first_image))
    members = defaultdict(list)
    for identity in shuffled:
        members[clusters[identity]].append(identity)
    groups = [np.array(group) for group in members.values()]
    if not annotations.are_tracks:
        return groups
    groups.sort(key=lambda group: np.median(first_image[group]))
    start = random.Random(seed).randrange(len(groups))
    return groups[start:] + groups[:start]


def _draw_whole_groups(groups: list[np.ndarray], size: int, splits: int) -> list[np.ndarray]:
    """Gives each split the next groups, up to about `size` identities. One that is far too large stays in training."""
    largest = max(2 * size, sorted(map(len, groups))[min(splits, len(groups)) - 1])
    waiting = deque(group for group in groups if len(group) <= largest)
    drawn = []
    for later_splits in reversed(range(splits)):
        taken: list[int] = []
        while len(taken) < size and len(waiting) > later_splits:
            taken += waiting.popleft().tolist()
        drawn.append(np.array(taken, int))
    return drawn


def _cluster_by_clothes(annotations: Annotations, in_order: np.ndarray) -> np.ndarray:
    """Gives each identity a label. Those with the same label wear the same colours."""
    from scipy.cluster.hierarchy import fcluster, linkage

    identities = annotations.records.identities
    images_of = np.split(np.argsort(identities, kind="stable"), np.cumsum(np.bincount(identities))[:-1])
    labels = np.arange(len(in_order))
    for start in range(0, len(labels), COMPARED_AT_ONCE):
        if len(people := in_order[start : start + COMPARED_AT_ONCE]) > 1:
            roots = np.sqrt(_clothes(annotations, [images_of[person] for person in people]), dtype=np.float32)
            one, other = np.triu_indices(len(people), 1)
            distances = (1 - roots @ roots.T)[one, other].clip(0)
            distances[annotations.are_tracks & (other - one <= NEIGHBOURS)] /= 2
            tree = linkage(distances, "average")
            clusters = fcluster(tree, _cut_height(tree[:, 2]), "distance")
            labels[people] = people[np.unique(clusters, return_index=True)[1]][clusters - 1]
    return labels


def _cut_height(heights: np.ndarray) -> float:
    """Chooses where the clusters end. If a few people come back often, the distances have a clear gap there."""
    is_before_a_gap = (heights[:-1] < 3 * ALIKE) & (heights[1:] > 2 * heights[:-1])
    return max([ALIKE, *heights[:-1][is_before_a_gap]])


def _clothes(annotations: Annotations, people: list[np.ndarray]) -> list[np.ndarray]:
    """Gives each person's mean histogram. An unreadable image is passed over: the check of the images reports it."""
    paths = [sorted(annotations.records.paths[image] for image in images)[:IMAGES_EACH] for images in people]
    root = annotations.image_root
    scan = scan_images(root, [*chain(*paths)], lambda path: clothes_histogram(load_image(path, enough=(64, 64))))
    found = ([scan.features[path] for path in own if path in scan.features] for own in paths)
    return [np.mean(own, 0) if own else np.zeros(BANDS * LEVELS**3) for own in found]
