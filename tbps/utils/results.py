"""The types of what training and testing report. Each is a plain dict at run time, and is saved as JSON."""

from typing import NotRequired, TypedDict

MODEL_LABELLED = "model-labelled"
LEAST_IDENTITIES = 10  # for an interval. One from fewer people would be far too sure of itself

Metrics = dict[str, float]  # rank1, rank5, rank10, mAP and mINP, in percent


class SeenInTraining(TypedDict):
    """How many of the scored images the model was trained on, and how many identities those show."""

    images: int
    identities: int


class ReadingScore(TypedDict):
    """A mean area under the ROC curve, from 0 to 1. Chance is 0.5."""

    as_written: float  # by the method's own score for the sentence
    in_search: float
    queries: dict[str, list[float]]  # both, for each query


class Result(TypedDict):
    """The scores of one model on one split: what `test --json` writes."""

    t2i: Metrics  # text to image
    i2t: NotRequired[Metrics]  # whole frames have none
    t2i_reranked: NotRequired[Metrics]
    # Where the queries are categories of attributes: those that training people have, and the others.
    t2i_seen: NotRequired[Metrics]
    t2i_unseen: NotRequired[Metrics]
    i2i: NotRequired[Metrics]  # the search by photo, if anyone has several images
    queries: NotRequired[dict[str, int]]  # how many each of those three directions has
    photo_gallery: NotRequired[int]  # the images that a photo is searched among
    mAP_trapezoid: NotRequired[dict[str, float]]  # on Market-1501, by direction: mAP as its own kit computes it
    reading: NotRequired[dict[str, ReadingScore]]  # `negated_things`, `negated_colours` and `binding`, from attributes
    intervals: dict[str, dict[str, list[float] | None]]  # of rank1 and mAP, for each direction; None if too few people
    captions: int
    images: int
    detections: NotRequired[int]  # in whole frames, these are the gallery
    boxes_found: NotRequired[float]  # the percentage of the described people's boxes that a detection overlaps enough
    split: NotRequired[str]
    data_digest: NotRequired[str]  # of the split's images, captions and identities, wherever the files lie
    seen_in_training: NotRequired[SeenInTraining | None]  # None where the checkpoint cannot tell
    caption_source: NotRequired[str]  # "model-labelled", if the annotations say that a model wrote any of the captions
    validated_on: NotRequired[str]  # the name of the set in --validate_on
    scored_with: NotRequired[dict[str, object]]  # the settings that change the scores
    cost: NotRequired[dict[str, int]]  # at test time: `parameters`, and the `flops` of one pair
    cut_captions: NotRequired[int]  # how many were longer than the model reads
    environment: NotRequired[dict[str, str]]  # the versions of tbps, torch and transformers, and the device
    # For paired differences: each identity's number of `queries`, and its sum of each text-to-image metric.
    per_identity: NotRequired[dict[str, list[float]]]
    selected_on: NotRequired[str]  # how the checkpoint was chosen: a key of `evaluation.results.SELECTIONS`
    tested_on: NotRequired[str]
    trained_on: NotRequired[str | None]
    model: NotRequired[str]
    written_by: NotRequired[str]  # the code base that trained it: tbps, NAFS, IRRA or RDE
    run_id: NotRequired[str]
    epoch: NotRequired[int]  # the one that the checkpoint ends, or lies within
    step: NotRequired[int]
    within_epoch: NotRequired[bool]
    training_loss: NotRequired[dict[str, float] | None]  # of that epoch, which tells one run's model from another's


class StepValidation(TypedDict):
    """A validation within an epoch, from `--eval_steps`."""

    step: int
    val: Result


class EpochLine(TypedDict):
    """One line of metrics.jsonl, and what `on_epoch` is given. A setting that moves on a plateau is a key too."""

    epoch: int
    step: int
    lr: list[float]  # of each parameter group, at the epoch's start
    loss: dict[str, float]  # the means of the weighted terms, and their `total`
    val: Result | None
    skipped_images: NotRequired[int]  # how many training images have proved unreadable so far
    val_steps: NotRequired[list[StepValidation]]


class StepLine(TypedDict):
    """One line of steps.jsonl, and what `on_step` is given after each update."""

    epoch: int
    step: int  # the number of updates so far, this one included
    lr: list[float]
    loss: dict[str, float]
    gradient_norm: float | None  # before clipping; None where fp16 overflowed and the update was skipped
    pairs_per_second: float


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
    bands: NotRequired[dict[str, tuple[float, float]]]  # from `Model.explained_bands`


class Summary(TypedDict):
    """What the report shows of an evaluation."""

    result: Result
    cmc: list[float]
    samples: list[Example]
    failures: list[Example]  # the worst query of each of the worst people
    failure_count: NotRequired[int]  # of all the queries whose first image is wrong


class RunRecord(TypedDict):
    """run.json: which run a log folder belongs to."""

    format_version: int
    run_id: str
    trained_on: str
    training_digest: str  # of the training split's annotations and images
    environment: dict[str, str]
    selected: Result | None  # the selected model's validation result, with `per_identity`
    selected_step: int | None
