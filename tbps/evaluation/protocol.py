"""What a split asks: its queries, their gallery, and which images answer each. Sentences and photos both search."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tbps.datasets import market
from tbps.datasets.annotations import Annotations
from tbps.datasets.attributes import Person, fixed_sentence
from tbps.datasets.pedes import PairDataset


@dataclass(frozen=True)
class PhotoSearch:
    """The search by photo. Each array has an entry for each of the split's images, and then for each distractor."""

    people: np.ndarray
    views: np.ndarray  # an image of the query's own person and view is left out of its gallery
    is_query: np.ndarray
    in_gallery: np.ndarray


@dataclass(frozen=True)
class Protocol:
    """An image answers a sentence when their labels are equal. A label is a person, or a category of attributes."""

    split: str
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


def protocol_of(annotations: Annotations, split: str) -> Protocol:
    """Every caption is a query, and so is every image. Market-1501 has its own rules for both."""
    pairs = PairDataset(annotations.image_root, None, split, 0, annotations=annotations)
    if annotations.market:
        return _market_protocol(annotations, annotations.market, pairs)
    every = np.ones(len(pairs.paths), bool)
    return Protocol(
        split=split,
        image_root=pairs.image_root,
        paths=pairs.paths,
        image_labels=pairs.image_labels,
        captions=pairs.captions,
        labels=pairs.labels,
        image_of_pair=pairs.image_of_pair,
        photos=PhotoSearch(pairs.image_labels, np.arange(len(every)), every, every),
        model_labelled=pairs.model_labelled,
    )


def _market_protocol(annotations: Annotations, labels: market.Labels, pairs: PairDataset) -> Protocol:
    """One query for each category. Held-out training people have no `query` folder, so each of their images asks."""
    is_test, table = pairs.split == "test", annotations.table
    sentence_of = {identity: fixed_sentence(person) for identity, person in labels.attributes.items()}
    sentences, first_image, categories = np.unique(
        [sentence_of[str(person)] for person in pairs.image_labels.tolist()], return_index=True, return_inverse=True
    )
    # As in the field, a test category counts as seen if any of the released training people has it, held out or not.
    trained_on = table.has_identity(table.is_in("train", "val") if is_test else table.is_in("train"))
    seen = [sentence_of[name] for name in table.names.take(np.flatnonzero(trained_on)) if name in sentence_of]

    distractors = labels.distractors if is_test else []
    paths = [*pairs.paths, *distractors]
    is_query = np.array([market.is_query(path) or not is_test for path in paths])
    photos = PhotoSearch(
        people=np.concatenate([pairs.image_labels, np.full(len(distractors), -1)]),
        views=np.array([market.camera(path) for path in paths]),
        is_query=is_query,
        in_gallery=~is_query if is_test else is_query,
    )
    return Protocol(
        split=pairs.split,
        image_root=pairs.image_root,
        paths=pairs.paths,
        image_labels=categories,
        captions=sentences.tolist(),
        labels=np.arange(len(sentences)),
        image_of_pair=first_image,
        photos=photos,
        distractors=distractors,
        is_unseen=~np.isin(sentences, seen),
        attributes=[labels.attributes[str(person)] for person in pairs.image_labels.tolist()],
    )
