"""Takes `tbps adapt` and `tbps distil` through their steps. Repeated, they pass over the steps that are finished."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tbps.adaptation.captioners import load_captioner
from tbps.adaptation.crops import Crops, CropTrack, find_crops, find_tracks, hold_out_tracks
from tbps.adaptation.labelling import TextRow, caption_job, describe_crops, descriptions, write_rows
from tbps.datasets import check_paths
from tbps.datasets.columns import SOURCE_COLUMN
from tbps.datasets.layout import CROP_TABLE
from tbps.evaluation.compare import paired_difference
from tbps.footage.cropping import crop
from tbps.models.checkpoint import open_checkpoint
from tbps.models.run_folder import BEST, LAST
from tbps.settings import Flags, Settings
from tbps.settings.scopes import MACHINE
from tbps.training.api import training_settings
from tbps.training.launch import run_training
from tbps.training.step import training_devices
from tbps.utils import MODEL_LABELLED, PathLike, UserError, distributed, limits, log
from tbps.utils.jobs import Job

# What the two commands keep in their run's folder, beside the run:
DATA = Path("data")
CROPS = DATA / "crops"
LABELS = DATA / "labels.jsonl"

STARTING_METHODS = ("phrases", "clip", "nam", "irra", "tbps_clip", "tracks")  # `tracks` can score as each of these does
UNDESCRIBED = "a person"
LABELLING_OPTIONS = ("track_folders", "captioner", "init_from", "validate_on")  # the crops do not depend on these


@dataclass(frozen=True)
class Adapted:
    """What `adapt` made. The scores are the mAP of sentences on the validation data."""

    model: Path  # the run's folder, which `load_model` and `--model_path` take
    before: float
    after: float
    interval: list[float] | None  # 95%, of their difference
    is_changed: bool  # False if no epoch beat the starting model, which the folder then holds
    seen_images: int = 0  # of the validation data, which it was also trained on

    @classmethod
    def of_run(cls, folder: Path) -> Self:
        """Reads the outcome from a finished run that validated its start."""
        checkpoint = open_checkpoint(folder / LAST)
        best = checkpoint.training and checkpoint.training.best
        assert best and best["evaluation"]
        before = checkpoint.data["before_training"]
        after = best["evaluation"]["result"]
        own, start = (np.array([result["per_identity"]["mAP"]]) for result in (after, before))
        gain = paired_difference(own, start, np.array(after["per_identity"]["queries"]), same_seeds=True)
        seen = after["seen_in_training"]["images"] if after["seen_in_training"] else 0
        return cls(folder, before["t2i"]["mAP"], after["t2i"]["mAP"], gain["over_identities"], best["step"] > 0, seen)

    @property
    def helped(self) -> bool:
        """Whether the gain is more than chance explains, on images that it was not trained on."""
        return self.interval is not None and self.interval[0] > 0 and not self.seen_images

    def __str__(self) -> str:
        if not self.is_changed:
            return (
                f"It did not help: sentences found the held-out people no better than before (mAP {self.before:.1f}). "
                f"{self.model / BEST} is therefore the starting model."
            )
        interval = " [{:+.1f}, {:+.1f}]".format(*self.interval) if self.interval else ""
        doubt = f"its training on {self.seen_images:,} of the validation images" if self.seen_images else "chance"
        return (
            f"{'It helped' if self.helped else f'It may have helped, but {doubt} could explain the gain'}: "
            f"the mAP of sentences on the validation data went from {self.before:.1f} to {self.after:.1f}, "
            f"a gain of {self.after - self.before:+.1f}{interval}. Use the model with --model_path {self.model}."
        )


def adapt_into(
    out: Path,
    source: Path,
    flags: Flags,
    detect: bool,
    detector: PathLike | None,
    track_folders: bool,
    per_track: int,
    captioner: str,
) -> Adapted:
    """Crops, captions and trains. `flags` are those that `tbps adapt` shares with `tbps train`."""
    settings = _adapting_settings(out, source, flags, captioner)
    options = {"detect": detect, "track_folders": track_folders, "per_track": per_track, "captioner": captioner}
    options |= {"init_from": settings.init_from, "validate_on": settings.validate_on, "source": str(source.resolve())}
    _begin_job(out, settings, options)
    if detect and not distributed.on_writer((out / CROPS / CROP_TABLE).exists):
        machine = {name: flags[name] for name in MACHINE if name in flags}
        distributed.on_writer(
            lambda: _warn(crop(source, out / CROPS, per_track=per_track, detector=detector, **machine).messages)
        )
    crops = find_crops(out / CROPS if detect else source)
    if not distributed.on_writer((out / LABELS).exists):
        _warn(crops.messages)
        tracks = find_tracks(crops, track_folders)
        try:
            training, held_out = (tracks, []) if settings.validate_on else hold_out_tracks(tracks)
        except UserError:  # it asks for more footage, which the next call has to crop
            shutil.rmtree(out / CROPS, ignore_errors=True)
            raise
        _label(out / LABELS, crops.root, [track.spread(per_track) for track in training], held_out, settings, captioner)
    run_training(_adapting_settings(out, crops.root, flags, captioner))
    return Adapted.of_run(out)


def _adapting_settings(out: Path, images: Path, flags: Flags, captioner: str) -> Settings:
    flags = flags | _run_flags("adapt", out, images)
    settings = training_settings(flags)
    if settings.validate_on:
        check_paths(settings.validate_on, "")
    if start := settings.init_from:
        if Path(start).exists() and (method := open_checkpoint(start).settings["method"]) not in STARTING_METHODS:
            raise UserError(
                f"--init_from {start} is a model of the method {method}, which cannot be adapted. "
                "Start from a run of the recipe best, or from an untuned --backbone."
            )
        if not captioner:  # captions from attributes would harm a model that has learned from better ones
            return settings
    return training_settings(flags | {"losses": settings.losses | {"identity_nce": 1.0}})


def _label(
    table: Path, root: Path, training: list[CropTrack], held_out: list[CropTrack], settings: Settings, captioner: str
) -> None:
    """Writes the data set of the crops below `root`. A track's caption comes from its first crop."""
    if len(training) < (needed := settings.batch_size // settings.pairs_per_identity):
        raise UserError(f"A batch needs {needed} tracks, but {len(training)} are left. Lower --batch_size.")
    log.info("%s tracks to learn from, and %s held out", f"{len(training):,}", f"{len(held_out):,}")

    job = caption_job(table)
    to_describe = training + held_out if "identity_nce" in settings.losses else held_out
    first_crops = Crops(root, sorted(track.crops[0] for track in to_describe))
    source = MODEL_LABELLED
    if to_describe:
        flags = settings.model_dump(include={*MACHINE, *(() if captioner else ("image_size",))})
        model = load_captioner(captioner or settings.init_from or settings.backbone, flags)
        source += f" by {model.name}"
        distributed.on_writer(lambda: job.begin({"captioner": model.name}))
        describe_crops(first_crops, model, job, 1, seed=0)
    with distributed.shared_errors():
        if distributed.is_writer():
            captions = {one.name: one.captions[0] for one in descriptions(job, first_crops.names) if one.captions}
            if held_out and not any(track.crops[0] in captions for track in held_out):
                job.delete()
                raise UserError(f"None of the held-out crops in {root} could be described. Name another --captioner.")
            write_rows(table, _label_rows(training, held_out, captions, source))
            job.delete()


def distil_into(out: Path, source: Path, flags: Flags) -> None:
    """Trains a run of the recipe `small` on a folder of crops."""
    crops = find_crops(source)
    if len(crops.names) > limits.DISTILLED_CROPS:
        raise UserError(f"{source} has more crops than the limit of {limits.DISTILLED_CROPS:,}. Give a part of it.")
    settings = training_settings(flags | _run_flags("small", out, crops.root))
    _begin_job(out, settings, {"command": "distil", "source": str(source.resolve()), "init_from": settings.init_from})
    if not distributed.on_writer((out / LABELS).exists):
        _warn(crops.messages)
        tracks = [CropTrack("", [name]) for name in crops.names]
        distributed.on_writer(lambda: write_rows(out / LABELS, _label_rows(tracks, [], {}, MODEL_LABELLED)))
    run_training(settings)


def _run_flags(recipe: str, out: Path, images: Path) -> dict[str, object]:
    return {"recipe": recipe, "checkpoint_dir": out, "anno_dir": out / LABELS, "image_dir": images, "resume": True}


def _begin_job(out: Path, settings: Settings, options: Mapping[str, object]) -> None:
    """Joins the other processes, and refuses a folder that holds anything but this command's earlier work."""
    distributed.join(training_devices(settings)[0])
    job = Job[None](out, out / DATA)
    distributed.on_writer(job.check_out_folder)
    distributed.on_writer(lambda: job.begin(options, free=() if (out / LABELS).exists() else LABELLING_OPTIONS))


def _label_rows(
    training: list[CropTrack], held_out: list[CropTrack], captions: Mapping[str, str], source: str
) -> Iterator[TextRow]:
    """Gives a row for each crop, with the caption of its track's first crop.

    That crop is left out of a held-out track, since the captioner's own model would find it too easily.
    """
    for number, (camera, crops) in enumerate(training + held_out):
        split = "train" if number < len(training) else "val"
        caption = captions.get(crops[0], UNDESCRIBED)
        if split == "train" or caption != UNDESCRIBED:
            shared = {"caption": caption, "id": f"{camera}/{number}", "split": split, SOURCE_COLUMN: source}
            yield from ({"image": name} | shared for name in (crops if split == "train" else crops[1:]))


def _warn(messages: list[str]) -> None:
    for message in messages:
        log.warning("%s", message)
