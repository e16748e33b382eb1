"""Finds the crops below a folder, sorts them into tracks, and holds some of those out."""

import os
import posixpath
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate, filterfalse
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tbps.datasets.columns import identity_text
from tbps.datasets.formats import AnnotationFile
from tbps.datasets.layout import CROP_TABLE
from tbps.footage.cropping import CROP_NAME, HEADER
from tbps.footage.files import describe_kinds, find_files, nothing_found
from tbps.footage.names import series_of
from tbps.utils import LEAST_IDENTITIES, UserError, limits

ORIGIN_COLUMNS = HEADER[3:]  # the file, frame, time and box that a crop came from
HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 200
CROPS_OF_A_HELD_OUT_TRACK = 3  # one to write the caption from, and the others to be found by it


@dataclass
class Crops:
    """The images below a folder."""

    root: Path
    names: list[str]  # in order, each starting from `root`
    columns: dict[str, dict[str, str]] = field(default_factory=dict)  # each name's id and origin, from `tbps crop`
    messages: list[str] = field(default_factory=list)


def find_crops(folder: Path) -> Crops:
    """Lists the images below a folder. If `tbps crop` wrote it, they are those in its `imgs/` that its table has."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give the folder that holds the crops.")
    top = folder.resolve().parent if folder.resolve().name == "imgs" else folder
    was_cropped = (top / CROP_TABLE).is_file() and (top / "imgs").is_dir()
    if not was_cropped and (top / ".unfinished").is_dir():
        raise UserError(f"`tbps crop` has not finished {top}. Wait for it, or repeat that command.")
    crops = Crops(top / "imgs" if was_cropped else folder, [])
    passed_over = Counter[str]()
    files = find_files(crops.root, crops.root, False, passed_over, crops.messages)
    names = sorted(os.fsdecode(file.name) for file in files)
    crops.names = list(filter(_can_stand_in_a_table, names))
    if not crops.names:
        raise nothing_found(folder, False, passed_over)
    if unwritable := list(filterfalse(_can_stand_in_a_table, names)):
        crops.messages.append(
            f"Passed over {len(unwritable):,} image(s) whose name a table cannot hold, such as {unwritable[0]!a}."
        )
    if passed_over:
        crops.messages.append(describe_kinds(passed_over))
    if was_cropped:
        _apply_table(crops, top / CROP_TABLE)
    return crops


def _apply_table(crops: Crops, table: Path) -> None:
    """Takes each crop's identity and origin from the table of `tbps crop`, and drops those whose rows were deleted."""
    listed = set()
    for raw in AnnotationFile(table, also=ORIGIN_COLUMNS).parts():
        keys = {role: own[0] for role, own in raw.roles.items() if own and role in ("image", "id")}
        keys |= {key: key for key in ORIGIN_COLUMNS if key in raw.columns}
        for cells in zip(*map(raw.texts, keys.values()), strict=True):
            row = dict(zip(keys, cells, strict=True))
            listed.add(name := posixpath.normpath(row.pop("image").replace("\\", "/")))
            if identity := identity_text(row.get("id")):
                crops.columns[name] = row | {"id": identity}
    # An image with a name of the user's own was added by hand, and so never had a row.
    kept = [name for name in crops.names if name in listed or not CROP_NAME.fullmatch(name)]
    if not kept:
        raise UserError(f"Every row of {table} has been deleted, so there is nothing to describe.")
    if deleted := len(crops.names) - len(kept):
        crops.messages.append(f"Left out {deleted:,} crop(s) whose rows were deleted from {CROP_TABLE}.")
    crops.names = kept


def has_only_crop_columns(table: Path) -> bool:
    """Says whether the user has added no column to the table of `tbps crop`."""
    return all(raw.headers.keys() <= set(HEADER) for raw in AnnotationFile(table).parts())


def _can_stand_in_a_table(name: str) -> bool:
    return name.isprintable() and name == name.strip() and "\\" not in name


class CropTrack(NamedTuple):
    """The crops of one walk past one camera."""

    camera: str
    crops: list[str]

    def spread(self, count: int) -> "CropTrack":
        """Keeps at most `count` crops, evenly spaced from the first to the last."""
        places = np.unique(np.linspace(0, len(self.crops) - 1, count).round().astype(int))
        return self._replace(crops=[self.crops[place] for place in places])


def find_tracks(crops: Crops, in_folders: bool) -> list[CropTrack]:
    """Groups crops by the table of `tbps crop`, or `in_folders` of camera/track/. Any other crop is a track alone."""
    found = defaultdict[tuple[str, str], list[str]](list)
    for name in crops.names:
        folder = posixpath.dirname(name)
        if in_folders:
            found[posixpath.dirname(folder), folder or name].append(name)
        elif row := crops.columns.get(name):
            series = series_of(row.get("source", ""))  # without dates, so any folder that is left names a camera
            found[posixpath.dirname(series).strip("/") or series, row["id"]].append(name)
        else:
            found[folder, name].append(name)
    if len(found) > limits.ADAPTED_TRACKS:
        raise UserError(f"{crops.root} has more tracks than the limit of {limits.ADAPTED_TRACKS:,}. Give a part of it.")
    return [CropTrack(camera, names) for (camera, _), names in found.items()]


def hold_out_tracks(tracks: list[CropTrack]) -> tuple[list[CropTrack], list[CropTrack]]:
    """Splits the tracks into those to train on, and those to validate on.

    The last of each camera are held out. Tracks that are close in time often show one person, who must not be in both.
    """
    candidates = defaultdict[str, list[int]](list)
    for number, track in enumerate(tracks):
        if len(track.crops) > 1:
            candidates[track.camera].append(number)
    count = sum(map(len, candidates.values()))
    share = min(HELD_OUT_SHARE, MOST_HELD_OUT / max(count, 1))
    held_out = set[int]()
    # The share is rounded over all the cameras so far, or those with only a track or two would never give one.
    for own, so_far in zip(candidates.values(), accumulate(map(len, candidates.values())), strict=True):
        held_out.update(own[::-1][: round(share * so_far) - len(held_out)])
    if len(held_out) < LEAST_IDENTITIES:
        raise UserError(
            f"{count:,} tracks have several crops, and it takes about {LEAST_IDENTITIES / HELD_OUT_SHARE:.0f} to tell "
            "whether training helps. Give more footage, or give --validate_on some described pictures. For crops with "
            "a folder for each track, add --track_folders."
        )
    training = [track for number, track in enumerate(tracks) if number not in held_out]
    return training, [tracks[number].spread(CROPS_OF_A_HELD_OUT_TRACK) for number in sorted(held_out)]
