"""Makes the splits that a data set lacks, by identity."""

import hashlib
from dataclasses import replace

import numpy as np

from tbps.datasets.annotations import Annotations
from tbps.datasets.record_table import SPLIT_CODES, RecordTable
from tbps.errors import UserError
from tbps.settings import Settings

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
    size = max(1, round(settings.holdout * len(pool)))
    if size * len(wanted) >= len(pool):
        raise UserError(
            f"{annotations.files} has {len(pool)} identities to train on: too few to hold out "
            f"{' and '.join(wanted)} ones. Add more, or give the splits yourself and use --select_on last."
        )
    # A seeded hash orders them the same on every machine, whatever the file's order.
    hashes = (hashlib.sha256(f"{settings.split_seed} {name!a}".encode()).digest() for name in table.names.take(pool))
    drawn = pool[np.fromiter(hashes, "S8", len(pool)).view(">u8").argsort()[: size * len(wanted)]]
    split_of = np.full(len(table.names), SPLIT_CODES.index("train") if unsplit else -1, np.int8)
    split_of[drawn] = np.repeat([SPLIT_CODES.index(split) for split in wanted], size)
    made = split_of[table.identities]
    table = replace(table, splits=np.where(made < 0, table.splits, made))
    return replace(annotations, records=table), table.where(made >= 0)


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
