"""Makes the splits that a data set lacks, by identity."""

import hashlib
from dataclasses import replace

from tbps.datasets.annotations import Annotations
from tbps.errors import UserError
from tbps.settings import Settings

MadeSplits = dict[str, str]  # image path to split


def make_splits(annotations: Annotations, settings: Settings) -> MadeSplits:
    """Val and test for a file with no splits, or val from the training identities. Nothing if none is needed."""
    unsplit = annotations.has("")
    wanted = ["test"] if unsplit else []
    if settings.select_on == "val" and not annotations.has("val"):
        wanted.append("val")
    if not wanted:
        return {}
    pool = annotations.records if unsplit else annotations.split("train")
    # A seeded hash orders them the same on every machine, whatever the file's order.
    identities = sorted(
        {record.identity for record in pool},
        key=lambda identity: hashlib.sha256(f"{settings.split_seed} {identity!a}".encode()).digest(),
    )
    size = max(1, round(settings.holdout * len(identities)))
    if size * len(wanted) >= len(identities):
        raise UserError(
            f"{annotations.files} has {len(identities)} identities to train on: too few to hold out "
            f"{' and '.join(wanted)} ones. Add more, or give the splits yourself and use --select_on last."
        )
    split_of = {identity: wanted[i // size] for i, identity in enumerate(identities[: size * len(wanted)])}
    return {r.path: split_of.get(r.identity, "train") for r in pool if unsplit or r.identity in split_of}


def apply_splits(annotations: Annotations, made: MadeSplits, unseen: str = "test") -> Annotations:
    """Moves each identity that has an image in `made` to that split. Others with no split go to `unseen`."""
    movable = [record for record in annotations.records if record.split in ("", "train") and record.path in made]
    split_of = {record.identity: made[record.path] for record in movable}
    records = [r._replace(split=split_of.get(r.identity, r.split or unseen)) for r in annotations.records]
    return replace(annotations, records=records)
