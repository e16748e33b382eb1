"""All that allows for the runs and checkpoints of earlier releases. `settings.legacy` does so for their settings."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tbps.datasets.annotations import Annotations
from tbps.datasets.records import RecordTable
from tbps.datasets.seen import SeenImages
from tbps.utils import Plain

if TYPE_CHECKING:
    from tbps.models.checkpoint import Checkpoint


def in_current_format(content: Plain) -> Plain:
    """Adds what a checkpoint of an earlier format lacks."""
    if content["format_version"] == 1 and (best := content["best"]):
        best["step"] = next(line["step"] for line in content["history"] if line["epoch"] == best["epoch"])
    return {"group_names": [], "initial": {}, "refitted": {}} | content


def seen_by_resumed(resumed: "Checkpoint") -> SeenImages:
    """Gives the images that a resumed run has been trained on, besides those of its present data."""
    if resumed.images or resumed.imported:
        return resumed.seen_images
    # Format 1 has no digests. The run's own data has just been checked, but its ancestors are unknown.
    return SeenImages.none(complete=not resumed.settings["init_from"])


def without_inferred_splits(annotations: Annotations, resumed: "Checkpoint") -> Annotations:
    """Forgets the official splits that the ids give, if the run has made its own, as the first release did."""
    if annotations.split_by_id and "test" in [*resumed.made_splits.values(), *resumed.data.get("made", [])]:
        unsplit = [record._replace(split="") for record in annotations.records]
        return replace(annotations, records=RecordTable.of(unsplit))
    return annotations


def fingerprint(annotations: Annotations, split: str, resumed: "Checkpoint | None") -> str:
    """Gives a split's fingerprint as the run knows it. Earlier releases knew large files by their records too."""
    current = annotations.fingerprint(split)
    saved = resumed.data.get("fingerprints", {}).values() if resumed else ()
    if saved and current not in saved and (by_record := annotations.fingerprint(split, by_record=True)) in saved:
        return by_record
    return current
