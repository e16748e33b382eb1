"""A split as it is evaluated: its queries, their gallery, and what a result says about that data."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tbps.datasets import market
from tbps.datasets.annotations import Annotations
from tbps.datasets.images import pairs_of_copies
from tbps.datasets.pedes import PairDataset
from tbps.datasets.records import PackedStrings, RecordTable
from tbps.datasets.scan import MANY_IMAGES, perceptual_hashes
from tbps.datasets.seen import SeenImages
from tbps.datasets.sentences import fixed_sentence
from tbps.datasets.words import Person
from tbps.evaluation.metrics import Ranking, query_metrics
from tbps.utils.results import Result, SeenInTraining


@dataclass(frozen=True)
class PhotoSearch:
    """The search by photo. Each array has an entry for each of the split's images, and then for each distractor."""

    people: np.ndarray
    views: np.ndarray  # an image of the query's own person and view is left out of its gallery
    is_query: np.ndarray
    in_gallery: np.ndarray


@dataclass(frozen=True)
class EvalSplit:
    """The queries and the gallery of one split.

    An image answers a sentence when their labels are equal. A label is a person, or a category of attributes.
    """

    name: str  # val or test
    image_root: Path
    paths: Sequence[str]
    image_labels: np.ndarray
    captions: Sequence[str]
    labels: np.ndarray
    image_of_pair: np.ndarray  # for each caption, an image that it describes
    photos: PhotoSearch
    distractors: Sequence[str] = ()  # further images, for the search by photo alone
    is_unseen: np.ndarray | None = None  # for each category, whether no training person has it
    model_labelled: bool = False
    attributes: Sequence[Person] = ()  # for each image, where the data set has them

    # Both are scored in an order of their own, so that no score depends on the annotations', not even by rounding.

    @cached_property
    def image_order(self) -> np.ndarray:
        """The images' numbers, by path."""
        return np.argsort(np.array(list(self.paths), object), kind="stable")

    @cached_property
    def caption_order(self) -> np.ndarray:
        """The captions' numbers, by length. A batch of them then needs little padding."""
        paths = list(self.paths)
        keys = [(len(text), text, paths[image]) for text, image in zip(self.captions, self.image_of_pair, strict=True)]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))


def eval_split(annotations: Annotations, split: str) -> EvalSplit:
    """Makes a query of every caption, and of every image. Market-1501 has its own rules for both."""
    pairs = PairDataset(annotations.image_root, None, split, 0, annotations=annotations)
    every = np.ones(len(pairs.paths), bool)
    as_in_file = np.argsort(pairs.captions.rows)  # type: ignore[arg-type]  # the pairs come image by image
    plain = EvalSplit(
        name=split,
        image_root=pairs.image_root,
        paths=pairs.paths,
        image_labels=pairs.image_labels,
        captions=pairs.captions.take(as_in_file),
        labels=pairs.labels[as_in_file],
        image_of_pair=pairs.image_of_pair[as_in_file],
        photos=PhotoSearch(pairs.image_labels, np.arange(len(every)), every, every),
        model_labelled=annotations.is_model_labelled(split),
    )
    return _by_markets_rules(plain, annotations.records, annotations.market) if annotations.market else plain


def _by_markets_rules(split: EvalSplit, table: RecordTable, labels: market.Labels) -> EvalSplit:
    """Makes one query of each category. Held-out training people have no `query` folder, so all their images ask."""
    is_test = split.name == "test"
    sentence_of = {identity: fixed_sentence(person) for identity, person in labels.attributes.items()}
    people = [str(person) for person in split.image_labels.tolist()]
    sentences, first_image, categories = np.unique(
        [sentence_of[person] for person in people], return_index=True, return_inverse=True
    )
    # As in the field, a test category counts as seen if any of the released training people has it, held out or not.
    trained_on = table.has_identity(table.is_in("train", "val") if is_test else table.is_in("train"))
    seen = [sentence_of[name] for name in table.names.take(np.flatnonzero(trained_on)) if name in sentence_of]

    distractors = labels.distractors if is_test else []
    paths = [*split.paths, *distractors]
    is_query = np.array([market.is_query(path) or not is_test for path in paths])
    photos = PhotoSearch(
        people=np.concatenate([split.image_labels, np.full(len(distractors), -1)]),
        views=np.array([market.camera(path) for path in paths]),
        is_query=is_query,
        in_gallery=~is_query if is_test else is_query,
    )
    return replace(
        split,
        image_labels=categories,
        captions=sentences.tolist(),
        labels=np.arange(len(sentences)),
        image_of_pair=first_image,
        photos=photos,
        distractors=distractors,
        is_unseen=~np.isin(sentences, seen),
        attributes=[labels.attributes[person] for person in people],
    )


class Identities:
    """The people of a split, each known by a list of facts that does not depend on names or paths."""

    def __init__(self, facts: Mapping[int, Sequence[object]], seen: SeenInTraining | None) -> None:
        keys = {label: hashlib.sha256(json.dumps(sorted(own)).encode()).digest() for label, own in facts.items()}
        self._digest = hashlib.sha256(b"".join(sorted(keys.values()))).hexdigest()[:16]
        # Two results with the same digest then list their identities in the same order.
        self._place = {label: place for place, label in enumerate(sorted(keys, key=keys.__getitem__))}
        self._seen = seen

    def add_to(self, result: Result, captions: Ranking) -> None:
        """Notes in the result what was scored, and each identity's number of queries and sum of each metric."""
        places = [self._place[label] for label in captions.identities.tolist()]
        metrics = query_metrics(captions.ranked)
        sums = {name: np.bincount(places, values).round(8).tolist() for name, values in metrics.items()}
        result |= {"data_digest": self._digest, "seen_in_training": self._seen}
        result["per_identity"] = {"queries": np.bincount(places).tolist(), **sums}


class SplitContent(Identities):
    """A split, known by its images' bytes, its captions, and which of them belong to one person.

    `contents` are the digests of the data set's images, in its order. `seen` is what the model was trained on.
    """

    def __init__(self, split: EvalSplit, contents: np.ndarray, seen: SeenImages) -> None:
        people: dict[int, list[object]] = defaultdict(list)
        for caption, image, label in zip(split.captions, split.image_of_pair, split.labels, strict=True):
            people[int(label)].append((int(contents[image]), caption))
        for image in np.setdiff1d(np.arange(len(contents)), split.image_of_pair):  # a category has one sentence
            people[int(split.image_labels[image])].append((int(contents[image]), ""))

        paths = PackedStrings(split.paths)
        sightings = market.sighting_digests(paths)
        trained_on = np.isin(contents, seen.digests) | (np.isin(sightings, seen.digests) & (sightings != 0))
        if len(seen.perceptual_hashes):  # a copy may have been saved again, resized or mirrored
            hashes = perceptual_hashes(split.image_root, paths, mirrored=True)
            trained_on[pairs_of_copies(hashes, seen.perceptual_hashes)[0] // 2] = True  # two rows an image
        shown = split.photos.people[np.flatnonzero(trained_on)]
        unhashed = len(seen.digests) - len(seen.perceptual_hashes)  # too many to hash, though duplicates count once
        can_tell = (seen.complete and unhashed <= MANY_IMAGES // 2) or len(shown) > 0
        super().__init__(people, {"images": len(shown), "identities": len(set(shown))} if can_tell else None)
