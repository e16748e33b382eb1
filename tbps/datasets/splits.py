"""Makes the splits that a data set lacks, by identity."""

import hashlib
import random
from collections import defaultdict, deque
from dataclasses import replace

import numpy as np

from tbps.datasets.annotations import Annotations
from tbps.datasets.record_table import SPLIT_CODES, RecordTable
from tbps.datasets.repeats import first_images, likely_repeats, may_repeat_people
from tbps.settings import Settings
from tbps.utils.errors import UserError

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
