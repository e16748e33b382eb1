"""Finds the tracks of different cameras that show one person."""

import torch
import torch.nn.functional as F
from torch import Tensor

SHRINKAGE = 1.0  # of the scatter within tracks, toward its mean variance
ROUNDS = 5
LEAST_LEAD = -0.05  # of a match over the best look-alike that has to be someone else, as it shares a camera
BLOCK_SCORES = 2**24


class TrackMeans:
    """Sums the features of each track's crops, and how they scatter."""

    def __init__(self, tracks: int, width: int) -> None:
        self.sums, self.counts = torch.zeros(tracks, width, dtype=torch.float64), torch.zeros(tracks)
        self.squares = torch.zeros(width, width, dtype=torch.float64)

    def add(self, features: Tensor, tracks: Tensor) -> None:
        """Takes a batch."""
        features, tracks = F.normalize(features, dim=1).cpu().double(), tracks.cpu()
        self.sums.index_add_(0, tracks, features)
        self.counts.index_add_(0, tracks, torch.ones(len(tracks)))
        self.squares += features.T @ features

    def descriptors(self, cameras: Tensor) -> Tensor:
        """A unit vector for each track, less what its camera's tracks share, and less what varies within a track."""
        means = self.sums / self.counts.clamp_min(1)[:, None]
        variances, directions = torch.linalg.eigh(self.squares - means.T @ self.sums)
        variances = variances.clamp_min(0)
        for camera in cameras.unique():
            means[cameras == camera] -= means[cameras == camera].mean(0)
        whitened = means @ directions / (variances + SHRINKAGE * variances.mean() + 1e-9).sqrt()
        return F.normalize(whitened.float(), dim=1)


def link(descriptors: Tensor, cameras: Tensor) -> Tensor:
    """For each track, the first track of its person.

    In each round, two groups join if each is the other's best match, and no camera has a track in both.
    """
    groups = torch.arange(len(descriptors))
    for _ in range(ROUNDS):
        firsts, members = groups.unique(return_inverse=True)
        means = F.normalize(descriptors.new_zeros(len(firsts), descriptors.shape[1]).index_add(0, members, descriptors))
        seen_by = torch.zeros(len(firsts), int(cameras.max()) + 1).index_put((members, cameras), torch.tensor(1.0))
        best, leads = _best_matches(means, seen_by)
        own = torch.arange(len(firsts))
        joins = (best[best] == own) & (leads + leads[best] > 2 * LEAST_LEAD)
        groups = firsts[torch.where(joins, own.minimum(best), own)][members]
    return groups


def _best_matches(means: Tensor, seen_by: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's best among those of other cameras, and by how much that beats its best of the same cameras."""
    best, leads, rows = [], [], max(1, BLOCK_SCORES // len(means))
    for start in range(0, len(means), rows):
        cosines = means[start : start + rows] @ means.T
        cosines.diagonal(start).fill_(-1)
        shares_a_camera = seen_by[start : start + rows] @ seen_by.T > 0
        found = cosines.masked_fill(shares_a_camera, -2).max(1)
        best.append(found.indices)
        leads.append(found.values - cosines.masked_fill(~shares_a_camera, -1).amax(1))
    return torch.cat(best), torch.cat(leads)
