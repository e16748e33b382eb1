"""Reading, checking and loading data sets. From an annotation file to a batch, in this order:

    layout       finds the annotation files and the images' folder
    formats      reads a file into cells, and `columns` says which of them hold the image, caption, id and split
    rows         checks each row
    grouping     groups the sound rows into `records`, one for each image, and caches those of large files
    annotations  is the result: a whole data set, to which `splits` adds the splits that it lacks
    pedes        serves one split as (image, caption, label) pairs, which `transforms` augments
    loaders      puts the pairs into batches

This module holds what is needed before any large library is imported.
"""

import glob
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tbps.utils import UserError

SPLITS = ("train", "val", "test")


class Fault(NamedTuple):
    """Something that is wrong or odd in a data set."""

    kind: str
    message: str


def raise_first(faults: list[Fault]) -> None:
    """Raises the first of the faults, if there is any."""
    if faults:
        more = f" `tbps check` lists this and {len(faults) - 1:,} more." if len(faults) > 1 else ""
        raise UserError(faults[0].message + more)


def abridged(faults: list[Fault], examples: int = 3) -> Iterator[str]:
    """Yields the first few messages of each kind, and says how many of that kind there are in all."""
    for kind, count in Counter(fault.kind for fault in faults).items():
        yield from islice((fault.message for fault in faults if fault.kind == kind), examples)
        if count > examples:
            yield f"There are {count:,} of the kind {kind}. `tbps check --json` lists them all."


def check_paths(image_dir: str, anno_dir: str) -> None:
    """Refuses folders that do not exist."""
    if not image_dir:
        raise UserError("--image_dir is missing. Give the data set's folder, or try `tbps train --recipe demo`.")
    if not Path(image_dir).is_dir():
        raise UserError(f"--image_dir {image_dir} is not a folder. Give the data set's folder or its imgs/.")
    if anno_dir and not Path(anno_dir).exists() and not glob.glob(anno_dir):  # noqa: PTH207
        raise UserError(f"--anno_dir {anno_dir} does not exist. Give the annotation file or its folder.")
