"""What a checkpoint holds besides its model."""

from dataclasses import dataclass, field
from typing import TypedDict

from torch import Tensor

from tbps.utils.aliases import Plain
from tbps.utils.results import EpochLine, Result, StepValidation, Summary


class DataRecord(TypedDict, total=False):
    """What a run was trained on."""

    name: str
    source: str  # the public data set that it was recognised as, if any
    identities: int  # in the training split
    fingerprints: dict[str, str]  # of the annotations of each split in use
    started_from: str  # the --model_path of the run's first command
    run_id: str  # drawn when the run starts
    training_digest: str  # of the training split's annotations and images
    made: list[str]  # the splits that the files lacked
    images: dict[str, Tensor]  # the columns of an `ImageTable`
    seen_before: Tensor  # digests of other images that the model has been trained on, as through --init_from
    seen_looks: Tensor  # the looks of those and of its own training images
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
    # The state dicts of the optimizer, the rate's schedule, a loss setting's schedule, and fp16's loss scaler:
    optimizer: Plain
    scheduler: Plain
    adapted: Plain | None
    scaler: Plain
    group_names: list[str]  # what each of the optimizer's groups holds
