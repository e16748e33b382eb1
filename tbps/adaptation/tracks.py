"""Sorts crops into tracks, and holds some of those out."""

import posixpath
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tbps.adaptation.captioning.crops import Crops
from tbps.footage.names import series_of
from tbps.utils import limits
from tbps.utils.errors import UserError
from tbps.utils.results import LEAST_IDENTITIES

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 200
CROPS_OF_A_HELD_OUT_TRACK = 3  # one to write the caption from, and the others to be found by it


class CropTrack(NamedTuple):
    """The crops of one walk past one camera."""

    camera: str
    crops: list[str]

    def spread(self, count: int) -> "CropTrack":
        """With at most so many crops, from its first to its last."""
        places = np.unique(np.linspace(0, len(self.crops) - 1, count).round().astype(int))
        return self._replace(crops=[self.crops[place] for place in places])


def find_tracks(crops: Crops, in_folders: bool) -> list[CropTrack]:
    """By the table of `tbps crop`, or with a folder for each, below its camera's. Any other crop is a track alone."""
    found = defaultdict[tuple[str, str], list[str]](list)
    for name in crops.names:
        folder = posixpath.dirname(name)
        if in_folders:
            found[posixpath.dirname(folder), folder or name].append(name)
        elif row := crops.columns.get(name):
            found[series_of(row.get("source", "")), row["id"]].append(name)
        else:
            found[folder, name].append(name)
    if len(found) > limits.ADAPTED_TRACKS:
        raise UserError(f"{crops.root} has more tracks than the limit of {limits.ADAPTED_TRACKS:,}. Give a part of it.")
    return [CropTrack(camera, names) for (camera, _), names in found.items()]


def hold_out_tracks(tracks: list[CropTrack]) -> tuple[list[CropTrack], list[CropTrack]]:
    """The tracks to train on, and those to validate on.

    These are the last of each camera. Tracks that are close in time often show one person, who must not be in both.
    """
    candidates = defaultdict[str, list[int]](list)
    for number, track in enumerate(tracks):
        if len(track.crops) > 1:
            candidates[track.camera].append(number)
    count = sum(map(len, candidates.values()))
    share = min(HELD_OUT_SHARE, MOST_HELD_OUT / max(count, 1))
    held_out = {number for own in candidates.values() for number in own[round((1 - share) * len(own)) :]}
    if len(held_out) < LEAST_IDENTITIES:
        raise UserError(
            f"{count:,} tracks have several crops, and it takes about {LEAST_IDENTITIES / HELD_OUT_SHARE:.0f} to tell "
            "whether training helps. Give more footage, or add --track_folders if each folder holds one track, or give "
            "--validate_on some described pictures."
        )
    training = [track for number, track in enumerate(tracks) if number not in held_out]
    return training, [tracks[number].spread(CROPS_OF_A_HELD_OUT_TRACK) for number in sorted(held_out)]
