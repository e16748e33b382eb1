"""Learns from tracks that nobody has labelled, and keeps what the model knew. An id such as gate/17 is a track.

Before each epoch, the tracks of different cameras that look like one person are linked. The image tower then learns to
tell those people apart, and to give each crop the feature that the starting model gave its person on average. That
mean is free of any one view's pose and background, so sentences find it better. The text tower does not change.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tbps import losses
from tbps.datasets.pedes import PairDataset
from tbps.methods.phrases import PhraseModel
from tbps.models.identity_head import IdentityHead, features_with_parts
from tbps.models.model import FeaturePass
from tbps.models.objective import Batch
from tbps.models.pretrained import PretrainedParts
from tbps.settings import WITHOUT_CAPTIONS, Settings, register_method
from tbps.utils import log
from tbps.utils.tensors import Features

TOWER_SHARE = 0.5  # of an image's embedding, beside the identity's 1
SHRINKAGE = 1.0  # of the scatter within tracks, toward its mean variance
ROUNDS = 5
LEAST_LEAD = -0.05  # of a match over the best look-alike that has to be someone else, as it shares a camera
BLOCK_SCORES = 2**24


@register_method("tracks")
class Tracks(PhraseModel):
    """Two towers, and a head for the search by photo."""

    own_losses = ("keeping",)
    captionless_losses = WITHOUT_CAPTIONS
    loss_modules = ("objective", "heads")
    needed_losses = ("centre_nce",)

    def build(self, parts: PretrainedParts) -> None:
        super().build(parts)
        self.language_model.requires_grad_(False)
        self.heads = IdentityHead(self.image_model, self.width)

    def build_objective(self) -> None:
        super().build_objective()
        tracks = len(self.objective.get_buffer("loss_centre_nce.centres"))
        self.objective.register_buffer("track_groups", torch.arange(tracks))
        self.objective.register_buffer("track_features", torch.zeros(tracks, self.width))  # by the starting model

    def prepare_dataset(self, dataset: PairDataset) -> None:
        super().prepare_dataset(dataset)
        dataset.label_cameras()

    def image_features(self, images: Tensor, seed: int = 0) -> Features:
        return features_with_parts(self, images)

    @torch.no_grad()
    def pair_weights(self, survey: FeaturePass, epoch: int, data_set: str) -> None:
        """Links the tracks anew. Every pair counts alike."""
        groups = self.identity_groups()
        starting = self.objective.get_buffer("track_features")
        tower_sums = torch.zeros_like(starting)
        means = TrackMeans(*starting.shape)
        cameras = torch.zeros_like(groups)
        for batch in survey(images_only=True):
            tower = F.normalize(batch["image"], dim=1)
            tower_sums.index_add_(0, batch["label"], tower)
            means.add(self.heads(batch["parts"])["identity"] if self._has_learned() else tower, batch["label"])
            cameras[batch["label"]] = batch["camera"]
        if not epoch:
            starting.copy_(F.normalize(tower_sums, dim=1))
        linked = link(means.descriptors(cameras.cpu()), cameras.cpu())
        if len(linked.unique()) >= self.settings.batch_size:  # or too few would be left to fill a batch
            groups.copy_(linked)
        self.objective.get_buffer("loss_centre_nce.centres").zero_()
        log.info("The %s tracks are taken for %s people", f"{len(groups):,}", f"{len(groups.unique()):,}")

    def _has_learned(self) -> Tensor:
        return self.heads.get_buffer("standardise.num_batches_tracked") > 0

    def identity_groups(self) -> Tensor:
        return self.objective.get_buffer("track_groups")

    def losses(self, features: Features, settings: Settings, epochs_done: float) -> dict[str, Tensor]:
        """Runs the head first. Here its BatchNorm sees the whole batch, however it was divided."""
        people = {"track": features["label"], "label": self.identity_groups()[features["label"]]}
        return super().losses(features | people | self.heads(features["parts"]), settings, epochs_done)

    def loss(self, name: str, batch: Batch) -> Tensor:
        if name != "keeping":
            return super().loss(name, batch)
        starting = self.objective.get_buffer("track_features")
        person = F.normalize((batch.labels[:, None] == self.identity_groups()).float() @ starting, dim=1)
        target = F.normalize(person + starting[batch.features["track"]], dim=1)
        return losses.imitation(batch.features["image"], target, getattr(self.hubness, "captions", None), batch.scale)

    def index_image(self, features: Features) -> Features:
        identity = F.normalize(self.heads(features["parts"])["identity"], dim=1) * self._has_learned()
        joined = torch.cat([TOWER_SHARE * super().index_image(features)["embedding"], identity], dim=1)
        return {"embedding": F.normalize(joined, dim=1)}

    def index_text(self, features: Features) -> Features:
        return {"embedding": F.pad(super().index_text(features)["embedding"], (0, self.width))}


# Linking: finding the tracks of different cameras that show one person


class TrackMeans:
    """Sums the features of each track's crops, and how they scatter."""

    def __init__(self, tracks: int, width: int) -> None:
        self.sums = torch.zeros(tracks, width, dtype=torch.float64)
        self.counts = torch.zeros(tracks)
        self.squares = torch.zeros(width, width, dtype=torch.float64)

    def add(self, features: Tensor, tracks: Tensor) -> None:
        """Adds a batch of features, each to its track."""
        features = F.normalize(features, dim=1).cpu().double()
        tracks = tracks.cpu()
        self.sums.index_add_(0, tracks, features)
        self.counts.index_add_(0, tracks, torch.ones(len(tracks)))
        self.squares += features.T @ features

    def descriptors(self, cameras: Tensor) -> Tensor:
        """Gives each track a unit vector, less what its camera's tracks share and what varies within a track."""
        means = self.sums / self.counts.clamp_min(1)[:, None]
        variances, directions = torch.linalg.eigh(self.squares - means.T @ self.sums)
        variances = variances.clamp_min(0)
        for camera in cameras.unique():
            means[cameras == camera] -= means[cameras == camera].mean(0)
        whitened = means @ directions / (variances + SHRINKAGE * variances.mean() + 1e-9).sqrt()
        return F.normalize(whitened.float(), dim=1)


def link(descriptors: Tensor, cameras: Tensor) -> Tensor:
    """Finds for each track the first track of its person.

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
    """Finds each group's best match in other cameras, and by how much that beats its best in the same cameras."""
    best = []
    leads = []
    rows = max(1, BLOCK_SCORES // len(means))
    for start in range(0, len(means), rows):
        cosines = means[start : start + rows] @ means.T
        cosines.diagonal(start).fill_(-1)
        shares_a_camera = seen_by[start : start + rows] @ seen_by.T > 0
        found = cosines.masked_fill(shares_a_camera, -2).max(1)
        best.append(found.indices)
        leads.append(found.values - cosines.masked_fill(~shares_a_camera, -1).amax(1))
    return torch.cat(best), torch.cat(leads)
