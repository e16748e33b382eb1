"""Checkpoints: what they hold, and the one place that reads and writes them. docs/files.md describes the format."""

import json
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TypedDict

import safetensors.torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from tbps.datasets.scan import ImageTable
from tbps.datasets.seen import SeenImages, read_digests
from tbps.datasets.splits import MadeSplits
from tbps.models import legacy
from tbps.models.export_format import DIGESTS, LARGE_BYTES, WEIGHTS, ExportInfo, find_export
from tbps.models.model import TOWERS, Model, method_class, unused_tensors
from tbps.models.pretrained import PartsRecord
from tbps.models.run_folder import BEST, LAST, METRICS, read_metrics, read_record
from tbps.settings import ABOUT, DATA_PLACES, METHODS, Flags, Settings, overlay, upgraded, validate, without_places
from tbps.utils import Plain, UserError, check_format, fetching, first_line, log
from tbps.utils.results import EpochLine, Result, StepValidation, Summary
from tbps.utils.tensors import read_tensor_file, write_tensor_file

FORMAT_VERSION = 4
PER_IDENTITY = (  # these tensors have a row for each training identity, so a new run never takes them
    "objective.W",
    "objective.classifier",
    "objective.loss_centre_nce",
    "objective.track_",
    "objective.teacher_",
)


class DataRecord(TypedDict, total=False):
    """What a run was trained on."""

    name: str
    source: str  # the public data set that it was recognised as, if any
    identities: int  # in the training split
    fingerprints: dict[str, str]  # of the annotations of each split in use
    started_from: str  # the --model_path of the run's first command
    run_id: str  # drawn when the run starts
    training_digest: str  # of the training split's annotations and images
    images_digest: int  # of the training and validation images. A run that stops at a damaged one has none
    made: list[str]  # the splits that the files lacked
    images: dict[str, Tensor]  # the columns of an `ImageTable`
    seen_before: Tensor  # digests of other images that the model has been trained on, as through --init_from
    seen_looks: Tensor  # the perceptual hashes of those and of its own training images
    seen_completely: bool  # False if it started from a model that does not say what it was trained on
    skipped: Tensor  # digests of the paths of the unreadable images that the run left out from its start
    unreadable: list[int]  # the numbers of the training images that proved unreadable later
    environment: dict[str, str]
    before_training: Result  # the starting model's validation, if it was pretrained
    # Format 1 had these in place of the digests:
    made_splits: str  # JSON, of image path to split
    landmarks: list[int]  # see `Annotations.landmarks`


class Best(TypedDict):
    """The selected model so far."""

    score: list[float]
    epoch: int  # the one that it ends, or lies within
    step: int
    evaluation: Summary | None


@dataclass
class EpochState:
    """How far the current epoch has come."""

    batches_done: int = 0
    rates: list[float] = field(default_factory=list)  # at its start
    loss_sums: dict[str, float] = field(default_factory=dict)
    pair_weights: Tensor | None = None
    validations: list[StepValidation] = field(default_factory=list)

    @property
    def losses(self) -> dict[str, float]:
        """The mean of each term so far."""
        return {name: total / self.batches_done for name, total in self.loss_sums.items()}


@dataclass
class TrainingState:
    """Everything that a run needs in order to go on, apart from its weights."""

    epoch: int  # the last finished one, or -1
    step: int
    current: EpochState
    best: Best | None
    history: list[EpochLine]
    average: dict[str, Tensor]  # the weights that are scored, where they differ from the trained ones
    initial: dict[str, Tensor]  # the weights that the run started with, if `average` mixes them in
    refitted: dict[str, Tensor]  # the heads that were fitted to `average` after the last epoch, and are scored with it
    optimizer: StateDict
    scheduler: StateDict
    adapted: dict[str, float | None] | None  # the state of a `SettingOnPlateau`
    scaler: dict[str, float]  # fp16's loss scale and its counters
    group_names: list[str]  # what each of the optimizer's groups holds


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint: one of ours, an exported bundle, or one that another code base wrote."""

    path: Path
    weights: dict[str, Tensor]
    settings: Flags  # as stored; for another code base's file, only those that it implies
    parts: PartsRecord | None  # the tokenizer and the pretrained networks' shapes, where the file has them
    data: DataRecord  # empty where the file does not say
    epoch: int  # the last finished one, counted from 0, or -1
    written_by: str = "tbps"  # or the name of another code base
    training: TrainingState | None = None  # only our own training writes one
    imported: bool = False  # whether the file is in another code base's format
    exported: ExportInfo | None = None

    @classmethod
    def of_export(cls, folder: Path, export: ExportInfo) -> "Checkpoint":
        """Makes a checkpoint without weights of an export's description. It still says what it was trained on."""
        origin = export.origin
        data = DataRecord(name=origin.trained_on, made=origin.made_splits) if origin.trained_on else DataRecord()
        epoch = -1 if origin.epoch is None else origin.epoch
        return cls(folder, {}, export.settings, None, data, epoch, origin.written_by, exported=export)

    @property
    def from_nafs(self) -> bool:
        """Whether NAFS's own code wrote the file."""
        return self.imported and self.written_by == "NAFS"

    @property
    def step(self) -> int | None:
        """The number of updates so far, where the file says."""
        return self.training.step if self.training else None

    @property
    def made_splits(self) -> MadeSplits:
        """The splits that the run had to make, by image path. Only format 1 holds paths: see `images`."""
        return json.loads(self.data.get("made_splits", "{}"))

    @property
    def images(self) -> ImageTable | None:
        """The digests and splits of the run's images, where the file has them."""
        if self.exported:
            return read_digests(self.path / DIGESTS, False)[1]
        columns = self.data.get("images")
        return ImageTable(**{name: column.numpy().copy() for name, column in columns.items()}) if columns else None

    @property
    def seen_images(self) -> SeenImages:
        """What this model, and any that it started from, was trained on."""
        if self.exported:
            return read_digests(self.path / DIGESTS, self.exported.origin.seen_completely)[0]
        if not (images := self.images):
            return SeenImages.none(complete=False)
        hashes = [self.data["seen_looks"].numpy()] if "seen_looks" in self.data else []
        before = SeenImages(self.data["seen_before"].numpy(), self.data["seen_completely"], *hashes)
        return before.including(images.trained)

    @property
    def scored_weights(self) -> dict[str, Tensor]:
        """The weights, or their average and the refitted heads where the run has those."""
        changed = self.training.average | self.training.refitted if self.training else {}
        by_memory = {self.weights[name].data_ptr(): tensor for name, tensor in changed.items()}  # shared by two names
        return {name: by_memory.get(own.data_ptr(), own) if own.numel() else own for name, own in self.weights.items()}

    def settings_with(self, changes: Flags) -> Settings:
        """Gives the stored settings with `changes`, except those that would change the network's shape."""
        fixed = {name for name in self.settings if name in ABOUT and ABOUT[name].shape}
        return validate(overlay(self.settings, {name: value for name, value in changes.items() if name not in fixed}))

    def build_model(self, changes: Flags, *, scoring: bool) -> Model:
        """Builds the stored model on the CPU, with `changes` to its settings."""
        settings = self.settings_with(changes)
        settings = settings.replace(num_classes=settings.num_classes or self.data.get("identities", 0))
        if self.imported:  # its tokenizer may have to be fetched, but it holds all the weights
            settings = settings.replace(pretrained=False, model_path="")
        model = Model(settings, parts=self.parts)
        own = model.state_dict()
        fitting = _fitting(self.scored_weights if scoring else self.weights, own)
        unfilled = [key for key in own if key not in fitting and not key.endswith("num_batches_tracked")]
        if needed := [key for key in unfilled if not key.startswith("objective.")]:  # the losses' may start afresh
            raise UserError(
                f"{self.path} has no weights that fit {needed[0]} ({len(needed)} tensors in all). "
                "Use the losses and the text model that it was trained with."
            )
        unused = [key for key in self.weights if key not in own and not key.startswith("objective.")]
        trained = self.settings_with({})
        choose_heads = ("losses", *model.head_weights)  # with these, a user may leave a head out on purpose
        if any(getattr(settings, name) != getattr(trained, name) for name in choose_heads):
            unused = [key for key in unused if key.startswith(TOWERS) and "branch" not in key]
        if unused:
            raise unused_tensors(self.path, unused)
        is_large = self.exported is not None and self.exported.files.get(WEIGHTS, 0) > LARGE_BYTES
        model.load_state_dict(fitting, strict=False, assign=scoring and is_large)  # read from the disk only when used
        if unfilled and not scoring:
            log.warning("%s has nothing that fits %s, which starts afresh", self.path, ", ".join(unfilled))
        return model

    def initialise(self, model: Model) -> None:
        """Loads the weights that a new run starts from: the branches must fit, and the heads may."""
        own = model.state_dict()
        fitting = _fitting(self.scored_weights, own)
        fitting = {key: tensor for key, tensor in fitting.items() if not key.startswith(PER_IDENTITY)}
        fresh = [key for key in own if key not in fitting]
        if needed := [key for key in fresh if key.startswith(TOWERS) and "branch" not in key]:
            raise UserError(f"--init_from {self.path} holds another network: nothing fits {needed[0]}. Check --method.")
        model.load_state_dict(fitting, strict=False)
        lost = [key for key in self.weights if key not in own and not key.startswith("objective.")]
        if lost and f"method {self.settings['method']}" in self.settings.get("from_plugins", {}):
            log.warning("The plug-in's run has %d tensors that this method leaves out, such as %s", len(lost), lost[-1])
        modules = sorted({".".join(key.split(".")[:2]) for key in fresh})
        log.info("Took %d tensors from %s. New: %s", len(fitting), self.path, ", ".join(modules) or "nothing")


def _fitting(weights: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in weights.items() if key in own and tensor.shape == own[key].shape}


def write_checkpoint(path: Path, model: Model, settings: Settings, data: DataRecord, state: TrainingState) -> None:
    """Writes a checkpoint. A file of that name is replaced only once the new one is whole."""
    content = {
        "format_version": FORMAT_VERSION,
        "network": model.state_dict(),
        "settings": without_places(settings.stored(), DATA_PLACES),
        "parts": model.parts,
        "data": data,
        **vars(state),
        "current": vars(state.current),
    }
    write_tensor_file(content, path)


def write_bundle_weights(model: Model, folder: Path) -> None:
    """Writes a bundle's weights as safetensors. Of the losses' parameters, only a learned temperature is kept."""
    kept = {name: one for name, one in model.state_dict().items() if not name.startswith("objective.") or one.ndim == 0}
    # safetensors refuses tensors that share their memory, as a head's do if it has two names.
    weights = {name: tensor.to("cpu", copy=not name.startswith(TOWERS)).contiguous() for name, tensor in kept.items()}
    try:
        safetensors.torch.save_file(weights, folder / WEIGHTS)
    except safetensors.SafetensorError as error:
        raise OSError(first_line(error)) from None


class NotACheckpoint(UserError):
    """The file opens, but holds something else, such as a CNN's weights."""


def find_checkpoint(path: Path) -> Path:
    """Finds the file that `path` means. A run's folder means its best checkpoint."""
    if not path.exists():
        raise UserError(f"There is no checkpoint {path}. Give a checkpoint file or a run's folder.")
    if not path.is_dir():
        return path
    for best in (path / BEST, path / BEST.name, path / "best.pth"):  # the last is IRRA's and RDE's name
        if best.is_file():
            return best
    hint = "Give the folder of a run's checkpoints, or of an export."
    if (path / LAST).is_file():
        hint = f"Name {path / LAST} itself."
    elif (path / "config.json").is_file():
        hint = "It looks like a model of transformers: give it as the backbone."
    raise UserError(f"{path} holds no {BEST}. {hint}")


def open_checkpoint(path: str | Path, *, mapped: bool = True) -> Checkpoint:
    """Opens a checkpoint, a run's folder or a bundle, whoever wrote it.

    A `mapped` file's tensors are read only when used. Windows refuses to replace a file while it is mapped.
    """
    if folder := find_export(path):
        return _open_bundle(folder)
    path = find_checkpoint(Path(path))
    content = read_tensor_file(path, mapped=mapped)
    return _of_our_file(path, content) if "format_version" in content else _of_foreign_file(path, content)


def _open_bundle(folder: Path) -> Checkpoint:
    export = ExportInfo.read(folder)
    if export.format != "bundle":
        raise UserError(f"{folder} is an ONNX export, which can only score and search. Use a checkpoint or a bundle.")
    with fetching(str(folder), "Copy the whole export again."):
        parts = export.whole_parts(folder)
    settings = upgraded(export.settings, folder)
    weights = read_tensor_file(folder / WEIGHTS)
    return replace(Checkpoint.of_export(folder, export), weights=weights, settings=settings, parts=parts)


def _of_our_file(path: Path, content: Plain) -> Checkpoint:
    check_format(path, content["format_version"], FORMAT_VERSION)
    if missing := [key for key in ("network", "settings", "parts", "data", "best") if key not in content]:
        raise NotACheckpoint(f"{path} is not a whole checkpoint of tbps: it lacks {missing[0]!r}. Use another.")
    content = legacy.in_current_format(content)
    settings = upgraded(content["settings"], path)
    training = None
    if "step" in content:
        values = {field.name: content[field.name] for field in fields(TrainingState)}
        values["current"] = EpochState(**values["current"])
        training = TrainingState(**values)
    epoch = content.get("epoch", -1)
    return Checkpoint(path, content["network"], settings, content["parts"], content["data"], epoch, training=training)


def _of_foreign_file(path: Path, content: Plain) -> Checkpoint:
    """Asks each method whether its original code wrote the file."""
    epoch = content["epoch"] if isinstance(content.get("epoch"), int) else -1
    for name in list(METHODS):
        if found := method_class(name).import_checkpoint(content):
            parts = found.parts or None
            return Checkpoint(path, found.weights, found.settings, parts, {}, epoch, found.written_by, imported=True)
    raise NotACheckpoint(f"{path} is not a checkpoint of tbps, NAFS, IRRA or RDE. Give one that their training wrote.")


def selection(checkpoint: Checkpoint) -> str:
    """Says how the model was chosen among its run's, as a key of `SELECTIONS`."""
    if checkpoint.exported:
        return checkpoint.exported.origin.selected_on
    if checkpoint.imported:
        return "nafs" if checkpoint.from_nafs else "unknown"
    was_best = (state := checkpoint.training) and state.best and state.best["step"] == state.step  # when it was saved
    best = checkpoint.path.parent / BEST
    outdone = best.is_file() and open_checkpoint(best).step != checkpoint.step
    return checkpoint.settings["select_on"] if was_best and not outdone else "none"


def logs_belong_to(checkpoint: Checkpoint, logs: Path) -> bool:
    """Whether the metrics in the folder `logs`, if it has any, are those of the checkpoint's run."""
    if not (logs / METRICS).is_file() or not checkpoint.training:
        return not (logs / METRICS).is_file()
    if (record := read_record(logs)) and "run_id" in checkpoint.data:
        return record["run_id"] == checkpoint.data["run_id"]
    try:
        lines = read_metrics(logs)
    except UserError:  # a damaged file is written again
        return True
    return all(one["loss"] == other["loss"] for one, other in zip(lines[:1], checkpoint.training.history, strict=False))
