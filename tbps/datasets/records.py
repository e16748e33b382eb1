"""What a data set is made of. Search uses these too, so nothing here needs Arrow."""

from typing import NamedTuple

SPLITS = ("train", "val", "test")


class Record(NamedTuple):
    """One image, with all of its captions."""

    path: str
    identity: str  # "" in a row without one
    split: str  # "" where the file has no splits
    captions: list[str]
    paraphrases: list[str] | None = None  # back-translations, parallel to `captions`


class Fault(NamedTuple):
    """Something that is wrong or odd in a data set."""

    kind: str
    message: str
