"""NAFS's re-ranking by visual neighbours."""

import torch
from torch import Tensor

NEIGHBOURS = 5
BLOCK_SCORES = 2**24


def visual_neighbours(embeddings: Tensor) -> Tensor:
    """Each image's nearest ones by cosine, itself included: [N, 5]."""
    rows, neighbours = max(1, BLOCK_SCORES // len(embeddings)), []
    for start in range(0, len(embeddings), rows):
        cosines = embeddings[start : start + rows] @ embeddings.T
        cosines.diagonal(start).fill_(torch.inf)
        neighbours.append(cosines.topk(min(NEIGHBOURS, len(embeddings))).indices)
    return torch.cat(neighbours).cpu()


def rerank(scores: Tensor, neighbours: Tensor, weight: float) -> Tensor:
    """Adds the Jaccard overlap of each caption's best images with each image's neighbours."""
    count = neighbours.shape[1]
    among_best = torch.zeros(scores.shape[::-1], dtype=torch.uint8).scatter_(0, scores.topk(count).indices.T, 1)
    shared = among_best[neighbours].sum(1, dtype=torch.uint8).T.float()  # [captions, images]
    return scores + weight * shared / (2 * count - shared)
