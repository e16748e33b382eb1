"""Takes `tbps adapt` through its steps. Each one that is finished is passed over when the command is repeated."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tbps.adaptation.captioning.crops import Crops, find_crops
from tbps.adaptation.captioning.loading import load_captioner
from tbps.adaptation.folder import CROPS, LABELS, claim_folder
from tbps.adaptation.labels import write_labels
from tbps.adaptation.outcome import Adapted
from tbps.adaptation.tracks import find_tracks, hold_out_tracks
from tbps.datasets.layout import CROP_TABLE
from tbps.datasets.paths import check_paths
from tbps.footage.cropping import crop
from tbps.models.checkpoint import open_checkpoint
from tbps.models.placement import gpus_among, training_devices
from tbps.settings import Settings
from tbps.settings.scopes import MACHINE
from tbps.training.flags import training_settings
from tbps.training.session import run_training
from tbps.training.trainer import Callbacks
from tbps.utils import distributed
from tbps.utils.aliases import Flags
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError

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
