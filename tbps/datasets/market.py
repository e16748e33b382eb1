"""Market-1501 (Zheng et al., ICCV 2015) as released, with its attributes (Lin et al., Pattern Recognition, 2019)."""

import random
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from tbps.datasets import Fault
from tbps.datasets.records import PackedStrings, Record
from tbps.datasets.sentences import fixed_sentence, training_sentence
from tbps.datasets.words import ATTRIBUTES, OTHER, Person
from tbps.utils import UserError, digest, first_line

NAME = "Market-1501"
UNOFFICIAL_MARKET = f"{NAME} (unofficial)"
LABEL_FILE = "market_attribute.mat"
TRAIN = "bounding_box_train"
QUERY = "query"
GALLERY = "bounding_box_test"
DISTRACTOR = "0000"
JUNK = "-1"
# The people and the pictures of each part. Junk takes no part in any score, so it is not counted.
OFFICIAL = {TRAIN: (751, 12936), QUERY: (750, 3368), GALLERY: (750, 13115), "distractors": (1, 2798)}
SIGHTING = r"(?:^|/)(?P<frame>[0-9]{4}_c[0-9]s[0-9]_[0-9]{6})_[0-9]{2}\.[^/]*$"
PICTURE_NAME = re.compile(r"(-1|[0-9]{4})_c([0-9])s[0-9]+_[0-9]+_[0-9]+(\.jpg)+", re.IGNORECASE)
# Each of these fields of the label file counts from 1 through the values in `ATTRIBUTES`.
FIELDS = {name: name for name in ("gender", "age", "hair", "hat", "backpack", "bag", "handbag")} | {
    "sleeves": "up",
    "bottom": "clothes",
    "bottom_length": "down",
}
COLOUR_FIELDS = {"top_colour": "up", "bottom_colour": "down"}  # with a colour after it, as in `upblack`
WORDINGS = 4  # for each training person. So few that a frozen text tower reads each once, and remembers it


class Labels(NamedTuple):
    """What Market-1501 says beyond its records."""

    attributes: dict[str, Person]  # by identity
    distractors: list[str]  # the paths of the gallery's pictures that show none of the people
    name: str  # that its scores carry. It is the bare one only if no picture is missing, and none was added


def is_market(folder: Path) -> bool:
    """Says whether this folder is laid out as the released one."""
    return (folder / TRAIN).is_dir() or (folder / GALLERY).is_dir()


def camera(path: str) -> int:
    """Says which camera took this picture."""
    return int(path.rpartition("/")[2].partition("_")[2][1])


def is_query(path: str) -> bool:
    """Says whether the search by photo asks for this test picture. The others are its gallery."""
    return path.startswith(f"{QUERY}/")


def read_market(
    folder: Path, label_file: Path, faults: list[Fault], warnings: list[Fault]
) -> tuple[list[Record], Labels]:
    """Gives a record for each picture of a labelled person. Its caption is made from the person's attributes."""
    labelled = read_attributes(label_file)
    records = []
    distractors = []
    wordings: dict[str, list[str]] = {}  # by identity
    pictures = {part: Counter[str]() for part in OFFICIAL}
    for part, split in ((TRAIN, "train"), (GALLERY, "test"), (QUERY, "test")):
        for name, number in _pictures(folder / part, warnings):
            if number == DISTRACTOR and part == GALLERY:
                distractors.append(f"{part}/{name}")
                pictures["distractors"][number] += 1
            elif (identity := str(int(number))) in labelled[split]:
                if identity not in wordings:
                    wordings[identity] = _wordings(identity, labelled[split][identity], split)
                caption = wordings[identity][pictures[part][identity] % len(wordings[identity])]
                records.append(Record(f"{part}/{name}", identity, split, [caption]))
                pictures[part][identity] += 1
            elif number != JUNK:
                message = f"{label_file} has no {split} person {number}, whom {part}/{name} shows."
                faults.append(Fault("bad_record", f"{message} Use the pictures and the labels as released."))
    differences = [
        f"{part} has {counts.total():,} pictures of {OFFICIAL[part][1]:,}"
        for part, counts in pictures.items()
        if (len(counts), counts.total()) != OFFICIAL[part]
    ]
    if differences:
        message = f"This is not the whole of {NAME}, so its scores are marked as unofficial: {'; '.join(differences)}."
        warnings.append(Fault("unofficial_counts", message))
    return records, Labels(
        labelled["train"] | labelled["test"], distractors, UNOFFICIAL_MARKET if differences else NAME
    )


def _pictures(folder: Path, warnings: list[Fault]) -> list[tuple[str, str]]:
    """Gives the name of each picture, and the person's number in it."""
    names = sorted(path.name for path in folder.glob("*.[jJ][pP][gG]") if not path.name.startswith("."))
    for name in names:
        if not PICTURE_NAME.fullmatch(name):
            message = f"{folder / name} is not named like 0007_c2s3_070952_00.jpg, so it is left out."
            warnings.append(Fault("skipped_record", message))
    return [(name, parts[1]) for name in names if (parts := PICTURE_NAME.fullmatch(name))]


def _wordings(identity: str, person: Person, split: str) -> list[str]:
    """Draws a person's captions. They are in the data's fingerprint, so other draws would stop runs from resuming."""
    generator = random.Random(int(identity))
    others = WORDINGS - 1 if split == "train" else 0
    return [fixed_sentence(person), *(training_sentence(person, generator) for _ in range(others))]


def read_attributes(path: Path) -> dict[str, dict[str, Person]]:
    """Reads the attributes of each `train` and each `test` person. The two order their fields differently."""
    from scipy.io import loadmat

    fix = f"Get {LABEL_FILE} from https://github.com/vana77/Market-1501_Attribute"
    if not path.is_file():
        raise UserError(
            f"{NAME}'s attributes are missing: there is no {path}. {fix}, and put it there or give it as --anno_dir."
        )
    try:
        content = loadmat(path, simplify_cells=True)["market_attribute"]
        people = {split: _people(content[split]) for split in ("train", "test")}
    except KeyError as error:
        raise UserError(f"{path} does not hold {NAME}'s attributes: it lacks the field {error}. {fix}.") from None
    except Exception as error:  # a damaged file can raise anything
        raise UserError(f"{path} is damaged: {first_line(error)}. {fix}.") from None
    if shared := people["train"].keys() & people["test"].keys():
        raise UserError(f"{path} is damaged: person {min(shared)} is in both train and test. {fix}.")
    return people


def _people(fields: Mapping[str, np.ndarray]) -> dict[str, Person]:
    rows = (dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True))
    return {str(int(row["image_index"])): _person(row["image_index"], row) for row in rows}


def _person(number: str, labels: Mapping[str, int]) -> Person:
    def value(field: str, values: tuple[str, ...]) -> str:
        if labels[field] not in range(1, len(values) + 1):
            raise ValueError(f"person {number} has {labels[field]} for {field}, which goes from 1 to {len(values)}")
        return values[int(labels[field]) - 1]

    person = {name: value(field, ATTRIBUTES[name]) for name, field in FIELDS.items()}
    for name, start in COLOUR_FIELDS.items():
        worn = [colour for colour in ATTRIBUTES[name][:-1] if value(start + colour, ("no", "yes")) == "yes"]
        if len(worn) > 1:
            raise ValueError(f"person {number} has both {start}{worn[0]} and {start}{worn[1]}")
        person[name] = worn[0] if worn else OTHER
    return {name: person[name] for name in ATTRIBUTES}


def sighting_digests(paths: PackedStrings) -> np.ndarray:
    """Gives each path a digest of the person and the frame that its name states in Market-1501's way, or else 0.

    Market-1501 has several boxes of one person in one frame, and other data sets have taken other boxes of it.
    """
    digests = np.zeros(len(paths), np.int64)
    named = [pc.extract_regex(part, SIGHTING) for part in paths.parts()]
    rows = np.flatnonzero(np.concatenate([part.is_valid() for part in named] or [[]]))
    digests[rows] = [digest(NAME.encode() + one["frame"]) for part in named for one in part.drop_null().to_pylist()]
    return digests
