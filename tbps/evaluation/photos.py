"""The search by photo: images rank images, by the cosine of their embeddings."""

import numpy as np
import torch
from torch import Tensor

from tbps.evaluation.metrics import Gallery
from tbps.evaluation.protocol import PhotoSearch
from tbps.utils import distributed
from tbps.utils.devices import send

BLOCK_SCORES = 2**24


def rank_photos(embeddings: Tensor, search: PhotoSearch, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`Gallery.rank` of each query that has a match, and each one's person. `embeddings` are of the images in `order`.

    Under torchrun, each process ranks its share.
    """
    people, views, in_gallery = search.people[order], search.views[order], search.in_gallery[order]
    has_company = np.isin(people, _seen_in_several_views(people, views))
    queries = np.flatnonzero(search.is_query[order] & has_company)
    if not len(queries) or not in_gallery.any():
        return np.empty((0, 3)), people[:0]

    def rows_of(places: np.ndarray) -> Tensor:
        return embeddings[send(torch.from_numpy(places), embeddings.device)]

    gallery, candidates = Gallery(people[in_gallery], views[in_gallery]), rows_of(np.flatnonzero(in_gallery))

    def rank(block: np.ndarray) -> np.ndarray:
        return gallery.rank((rows_of(block) @ candidates.T).cpu(), people[block], views[block])

    size = max(1, BLOCK_SCORES // len(candidates))
    blocks = distributed.my_share([queries[start : start + size] for start in range(0, len(queries), size)])
    with distributed.shared_errors():
        mine = [rank(block) for block in blocks]
    ranked = np.concatenate(distributed.gather_shares(mine))
    has_match = ranked[:, 0] > 0
    return ranked[has_match], people[queries][has_match]


def _seen_in_several_views(people: np.ndarray, views: np.ndarray) -> np.ndarray:
    names, counts = np.unique(np.unique(np.stack([people, views]), axis=1)[0], return_counts=True)
    return names[counts > 1]
