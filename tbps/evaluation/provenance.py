"""What a result says about the data that it was scored on."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tbps.datasets.digests import SeenImages
from tbps.datasets.image_checks import picture_looks
from tbps.datasets.looks import LOOK_BYTES, pairs_of_copies
from tbps.datasets.market import sighting_digests
from tbps.datasets.strings import PackedStrings
from tbps.evaluation.protocol import Protocol
from tbps.settings import METRICS
from tbps.utils.results import SeenInTraining


class People:
    """The people of a split, each known by a list of facts that does not depend on names or paths."""

    def __init__(self, facts: Mapping[int, Sequence[object]]) -> None:
        keys = {label: hashlib.sha256(json.dumps(sorted(own)).encode()).digest() for label, own in facts.items()}
        self.digest = hashlib.sha256(b"".join(sorted(keys.values()))).hexdigest()[:16]
        # Two results with the same digest then list their identities in the same order.
        self._place = {label: place for place, label in enumerate(sorted(keys, key=keys.__getitem__))}

    def per_identity(self, ranked: np.ndarray, caption_labels: np.ndarray) -> dict[str, list[float]]:
        """Each identity's number of queries, and its sum of each metric, from `Gallery.rank`'s rows."""
        places = [self._place[label] for label in caption_labels.tolist()]
        first, precision, penalty = ranked.T
        values = dict(zip(METRICS, (first <= 1, first <= 5, first <= 10, precision, penalty), strict=True))
        sums = {name: np.bincount(places, column).round(8).tolist() for name, column in values.items()}
        return {"queries": np.bincount(places).tolist(), **sums}


class SplitContent(People):
    """A split, known by its images' bytes, its captions, and which of them belong to one person.

    `contents` are the digests of the data set's images, in its order. `seen` is what the model was trained on.
    """

    def __init__(self, protocol: Protocol, contents: np.ndarray, seen: SeenImages) -> None:
        people: dict[int, list[object]] = defaultdict(list)
        for caption, image, label in zip(protocol.captions, protocol.image_of_pair, protocol.labels, strict=True):
            people[int(label)].append((int(contents[image]), caption))
        for image in np.setdiff1d(np.arange(len(contents)), protocol.image_of_pair):  # a category has one sentence
            people[int(protocol.image_labels[image])].append((int(contents[image]), ""))
        super().__init__(people)

        paths = PackedStrings(protocol.paths)
        sightings = sighting_digests(paths)
        trained_on = np.isin(contents, seen.digests) | (np.isin(sightings, seen.digests) & (sightings != 0))
        if len(seen.looks):  # a copy may have been saved again, resized or mirrored
            looks = picture_looks(protocol.image_root, paths, mirrored=True)
            trained_on[pairs_of_copies(looks.reshape(-1, LOOK_BYTES), seen.looks)[0] // 2] = True
        self.seen: SeenInTraining | None = None
        if seen.complete or trained_on.any():
            shown = protocol.photos.people[np.flatnonzero(trained_on)]
            self.seen = {"images": len(shown), "identities": len(set(shown))}
