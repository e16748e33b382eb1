"""Takes `tbps adapt` and `tbps distil` through their steps. Repeated, they pass over the steps that are finished."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tbps.adaptation import Captioner
from tbps.adaptation.captioners import load_captioner
from tbps.adaptation.crops import Crops, CropTrack, find_crops, find_tracks, hold_out_tracks
from tbps.adaptation.labelling import Journal, describe_crops, write_rows
from tbps.datasets.columns import SOURCE_COLUMN, Row
from tbps.datasets.layout import CROP_TABLE
from tbps.datasets.paths import check_paths
from tbps.evaluation.differences import paired_difference
from tbps.footage.cropping import crop
from tbps.models.checkpoint import open_checkpoint
from tbps.models.placement import gpus_among, training_devices
from tbps.models.run_folder import BEST, LAST
from tbps.settings import Settings
from tbps.settings.scopes import MACHINE
from tbps.training.flags import training_settings
from tbps.training.session import run_training
from tbps.training.trainer import Callbacks
from tbps.utils import distributed, limits
from tbps.utils.aliases import Flags, Plain
from tbps.utils.directory import PathLike, makedir, read_json, write_json
from tbps.utils.errors import UserError
from tbps.utils.results import MODEL_LABELLED

FORMAT_VERSION = 1
OPTIONS, CROPS, LABELS = Path("data/options.json"), Path("data/crops"), Path("data/labels.jsonl")


def claim_folder(out: Path, options: Plain) -> None:
    """Refuses a folder that holds anything else than the same command's earlier work."""
    options = {"format_version": FORMAT_VERSION, **options}
    if (out / OPTIONS).is_file():
        earlier = read_json(out / OPTIONS)
        has_begun = (out / LABELS).exists() or (out / CROPS).exists()
        if has_begun and (changed := [name for name in options if options[name] != earlier.get(name)]):
            raise UserError(
                f"{out} was begun with the {changed[0]} {earlier.get(changed[0])!r}. Repeat that, or change --out."
            )
    elif out.is_file() or any(path.is_file() for path in out.rglob("[!.]*")):
        raise UserError(f"--out {out} already holds something. Choose a new or empty folder.")
    makedir((out / OPTIONS).parent)
    write_json(options, out / OPTIONS)


@dataclass(frozen=True)
class Adapted:
    """What `adapt` made. The scores are the mAP of sentences on the validation data."""

    model: Path  # the run's folder, which `load_model` and `--model_path` take
    before: float
    after: float
    interval: list[float] | None  # 95%, of their difference
    is_changed: bool  # False if no epoch beat the starting model, which the folder then holds

    @classmethod
    def of_run(cls, folder: Path) -> Self:
        """From a finished run that validated its start."""
        checkpoint = open_checkpoint(folder / LAST)
        best = checkpoint.training and checkpoint.training.best
        assert best and best["evaluation"]
        before, after = checkpoint.data["before_training"], best["evaluation"]["result"]
        own, start = (np.array([result["per_identity"]["mAP"]]) for result in (after, before))
        difference = paired_difference(own, start, np.array(after["per_identity"]["queries"]), same_seeds=True)
        return cls(folder, before["t2i"]["mAP"], after["t2i"]["mAP"], difference["over_identities"], best["step"] > 0)

    @property
    def helped(self) -> bool:
        """Whether the gain is more than chance explains."""
        return self.interval is not None and self.interval[0] > 0

    def __str__(self) -> str:
        if not self.is_changed:
            return (
                f"It did not help: sentences found the held-out people no better than before (mAP {self.before:.1f}). "
                f"{self.model / BEST} is therefore the starting model."
            )
        interval = " [{:+.1f}, {:+.1f}]".format(*self.interval) if self.interval else ""
        return (
            f"{'It helped' if self.helped else 'It may have helped, but chance could explain the gain'}: "
            f"the mAP of sentences on the held-out people went from {self.before:.1f} to {self.after:.1f}, "
            f"a gain of {self.after - self.before:+.1f}{interval}. Use the model with --model_path {self.model}."
        )


log = logging.getLogger(__name__)

STARTING_METHODS = ("clip", "nam", "irra", "tbps_clip", "tracks")  # for sentences, all score by their towers' cosine


@dataclass(frozen=True)
class Adaptation:
    """The fields are the flags of `tbps adapt`. `flags` are those that it shares with `tbps train`."""

    source: Path
    out: Path
    detect: bool
    detector: PathLike | None
    track_folders: bool
    per_track: int
    captioner: str
    flags: Flags

    def run(self) -> Adapted:
        """Crops, captions and trains."""
        settings = self._settings(self.source)
        options = {name: getattr(self, name) for name in ("detect", "track_folders", "per_track", "captioner")}
        options |= {name: getattr(settings, name) for name in ("init_from", "validate_on")}
        distributed.join(gpus_among(training_devices(settings)))
        with distributed.shared_errors():
            if distributed.is_writer():
                claim_folder(self.out, options | {"source": str(self.source.resolve())})
                self._crop()
        crops = find_crops(self.out / CROPS if self.detect else self.source)
        if not distributed.gather_objects((self.out / LABELS).exists())[0]:
            self._label(crops, settings)
        run_training(self._settings(crops.root), Callbacks())
        return Adapted.of_run(self.out)

    def _settings(self, images: Path) -> Settings:
        flags = self.flags | {"recipe": "adapt", "checkpoint_dir": self.out, "anno_dir": self.out / LABELS}
        settings = training_settings(flags := flags | {"image_dir": images, "resume": True})
        if settings.validate_on:
            check_paths(settings.validate_on, "")
        start = settings.init_from
        if (
            start
            and Path(start).exists()
            and (method := open_checkpoint(start).settings["method"]) not in STARTING_METHODS
        ):
            raise UserError(
                f"--init_from {start} is a model of the method {method}, which cannot be adapted. "
                "Start from a run of the recipe best, or from an untuned --backbone."
            )
        if (
            start and not self.captioner
        ):  # captions from attributes would harm a model that has learned from better ones
            return settings
        return training_settings(flags | {"losses": settings.losses | {"identity_nce": 1.0}})

    def _crop(self) -> None:
        if self.detect and not (self.out / CROPS / CROP_TABLE).exists():
            machine = {name: self.flags[name] for name in MACHINE if name in self.flags}
            written = crop(self.source, self.out / CROPS, per_track=self.per_track, detector=self.detector, **machine)
            for message in written.messages:
                log.warning("%s", message)

    def _label(self, crops: Crops, settings: Settings) -> None:
        for message in crops.messages:
            log.warning("%s", message)
        tracks, words = find_tracks(crops, self.track_folders), "identity_nce" in settings.losses
        training, held_out = (tracks, []) if settings.validate_on else hold_out_tracks(tracks)
        if len(training) < (needed := settings.batch_size // settings.pairs_per_identity):
            raise UserError(f"A batch needs {needed} tracks, but {len(training)} are left. Lower --batch_size.")
        log.info("%s tracks to learn from, and %s held out", f"{len(training):,}", f"{len(held_out):,}")
        flags = settings.model_dump(include={*MACHINE, *(() if self.captioner else ("image_size",))})
        name = self.captioner or settings.init_from or settings.backbone
        captioner = load_captioner(name, flags) if held_out or words else None
        training = [track.spread(self.per_track) for track in training]
        write_labels(self.out / LABELS, crops.root, training, held_out, captioner, words=words)


log = logging.getLogger(__name__)


def distil_into(out: Path, source: Path, flags: Flags) -> None:
    """The same call goes on after an interruption."""
    crops = find_crops(source)
    if len(crops.names) > limits.DISTILLED_CROPS:
        raise UserError(f"{source} has more crops than the limit of {limits.DISTILLED_CROPS:,}. Give a part of it.")
    places = {"checkpoint_dir": out, "anno_dir": out / LABELS, "image_dir": crops.root}
    settings = training_settings(flags | places | {"recipe": "small", "resume": True})
    distributed.join(gpus_among(training_devices(settings)))
    with distributed.shared_errors():
        if distributed.is_writer():
            claim_folder(out, {"command": "distil", "source": str(source.resolve()), "init_from": settings.init_from})
    if not distributed.gather_objects((out / LABELS).exists())[0]:
        for message in crops.messages:
            log.warning("%s", message)
        write_labels(out / LABELS, crops.root, [CropTrack("", [name]) for name in crops.names], [], None, words=False)
    run_training(settings, Callbacks())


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
