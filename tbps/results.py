"""The types of what training and testing report. Each is a plain dict at run time, and is saved as JSON."""

from typing import NotRequired, TypedDict

Metrics = dict[str, float]  # rank1, rank5, rank10, mAP and mINP, in percent


class Result(TypedDict):
    """The scores of one model on one split: what `test --json` writes."""

    t2i: Metrics  # text to image
    i2t: Metrics
    t2i_reranked: NotRequired[Metrics]
    intervals: dict[str, dict[str, list[float]]]  # 95% intervals of rank1 and mAP, for each direction
    captions: int
    images: int
    split: NotRequired[str]
    selected_on: NotRequired[str]  # how the checkpoint was chosen: a key of `evaluation.results.SELECTIONS`
    tested_on: NotRequired[str]
    trained_on: NotRequired[str | None]
    model: NotRequired[str]
    epoch: NotRequired[int]
    training_loss: NotRequired[dict[str, float] | None]  # of that epoch, which tells one run's model from another's


class EpochLine(TypedDict):
    """One line of metrics.jsonl, and what `on_epoch` is given. A setting that moves on a plateau is a key too."""

    epoch: int
    step: int
    lr: list[float]  # of each parameter group, at the epoch's start
    loss: dict[str, float]  # the means of the weighted terms, and their `total`
    val: Result | None


class StepLine(TypedDict):
    """What `on_step` is given after each update."""

    epoch: int
    step: int  # the number of updates so far, this one included
    lr: list[float]
    loss: dict[str, float]
    gradient_norm: float | None  # before clipping; None where fp16 overflowed and the update was skipped


class RankedImage(TypedDict):
    """One of a query's best images."""

    path: str
    score: float
    right: bool


class Example(TypedDict):
    """A query that the report shows."""

    caption: str
    path: str  # of the image that it describes
    rank: int  # of its first right image
    top: list[RankedImage]
    attention: dict[str, list[tuple[str, float]]]  # from `Model.explain`


class Summary(TypedDict):
    """What the report shows of an evaluation."""

    result: Result
    cmc: list[float]
    samples: list[Example]
    failures: list[Example]
