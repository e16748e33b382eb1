"""Writes tracks as a data set for the recipe `adapt`."""

from collections.abc import Iterator
from pathlib import Path

from tbps.adaptation.captioning.captioner import Captioner
from tbps.adaptation.captioning.crops import Crops
from tbps.adaptation.captioning.describing import describe_crops
from tbps.adaptation.captioning.journal import Journal
from tbps.adaptation.captioning.output import write_rows
from tbps.adaptation.tracks import CropTrack
from tbps.datasets.columns import SOURCE_COLUMN, Row
from tbps.utils import distributed
from tbps.utils.errors import UserError
from tbps.utils.results import MODEL_LABELLED

UNDESCRIBED = "a person"


def write_labels(
    out: Path,
    root: Path,
    training: list[CropTrack],
    held_out: list[CropTrack],
    captioner: Captioner | None,
    *,
    words: bool,
) -> None:
    """A track's caption is written from its first crop. Without `words`, only the held-out tracks get one.

    The first crop of a held-out track is then left out, since the captioner's own model would find it too easily.
    """
    described = Crops(root, sorted(track.crops[0] for track in [*held_out, *(training if words else [])]))
    journal, source = Journal(out), MODEL_LABELLED + (f" by {captioner.name}" if captioner else "")
    with distributed.shared_errors():
        if captioner and distributed.is_writer():
            journal.begin({"captioner": captioner.name})
    if captioner:
        describe_crops(described, captioner, journal, 1, seed=0)

    def rows() -> Iterator[Row]:
        captions = {one.name: one.captions[0] for one in journal.read(described.names) if one.captions}
        if held_out and not any(track.crops[0] in captions for track in held_out):
            raise UserError(f"None of the held-out crops in {root} could be described. Name another --captioner.")
        for number, track in enumerate([*training, *held_out]):
            caption, is_held_out = captions.get(track.crops[0], UNDESCRIBED), number >= len(training)
            shared = {"caption": caption, "id": f"{track.camera}/{number}", "split": "val" if is_held_out else "train"}
            if caption != UNDESCRIBED or not is_held_out:
                yield from ({"image": name, **shared, SOURCE_COLUMN: source} for name in track.crops[is_held_out:])

    with distributed.shared_errors():
        if distributed.is_writer():
            write_rows(out, rows())
            journal.delete()
