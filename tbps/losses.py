"""The losses, as functions. Features are [B, D], scores are [images, captions], and `labels` are identities."""

import torch
import torch.nn.functional as F
from torch import Tensor

FEATURE_WEIGHT = 10.0  # in `imitation`


def same_identity(labels: Tensor) -> Tensor:
    """M, [B, B]: True where two pairs show the same person."""
    return labels[:, None] == labels


def identity_targets(labels: Tensor) -> Tensor:
    """Q_ij = M_ij / sum_k M_ik"""
    same = same_identity(labels).float()
    return same / same.sum(1, keepdim=True)


def cosines(image: Tensor, text: Tensor) -> Tensor:
    """The cosine of every image with every caption."""
    return F.normalize(image, dim=-1) @ F.normalize(text, dim=-1).T


def _reverse_kl(logits: Tensor, targets: Tensor, epsilon: float) -> Tensor:
    """mean_i sum_j P_ij (log P_ij - log(Q_ij + epsilon)), P = softmax(logits)"""
    log_p = logits.log_softmax(1)
    return (log_p.exp() * (log_p - (targets + epsilon).log())).sum(1).mean()


def projection_matching(logits: Tensor, labels: Tensor) -> Tensor:
    """One direction of CMPM, which NAFS's local loss also uses. Its targets have unit Euclidean norm, not unit sum."""
    return _reverse_kl(logits, F.normalize(same_identity(labels).float(), dim=1), 1e-8)


def cmpm(image: Tensor, text: Tensor, labels: Tensor) -> Tensor:
    """Cross-modal projection matching (Zhang and Lu, 2018), in both directions."""
    image_to_text = image @ F.normalize(text, dim=1).T
    text_to_image = text @ F.normalize(image, dim=1).T
    return projection_matching(image_to_text, labels) + projection_matching(text_to_image, labels)


def cmpc(image: Tensor, text: Tensor, labels: Tensor, weight: Tensor) -> Tensor:
    """Cross-modal projection classification, of each feature projected on its partner. `weight` is [D, identities]."""
    classes = F.normalize(weight, dim=0)

    def classify(feature: Tensor, partner: Tensor) -> Tensor:
        direction = F.normalize(partner, dim=1)
        return F.cross_entropy(((feature * direction).sum(1, keepdim=True) * direction) @ classes, labels)

    return classify(image, text) + classify(text, image)


def identity_spread(features: Tensor, labels: Tensor) -> Tensor:
    """The mean squared distance between two features of one identity; 0 if the batch has no such two."""
    pairs = same_identity(labels).triu(1)
    squares = features.square().sum(1)
    return ((squares[:, None] + squares - 2 * features @ features.T).where(pairs, 0)).sum() / pairs.sum().clamp_min(1)


def _both_ways(logits: Tensor, targets: Tensor) -> Tensor:
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def infonce(logits: Tensor) -> Tensor:
    """CLIP's loss: each image picks its own caption from the batch, and each caption its own image."""
    return _both_ways(logits, torch.arange(len(logits), device=logits.device))


def identity_nce(logits: Tensor, labels: Tensor) -> Tensor:
    """InfoNCE in which every pair of one identity is a positive."""
    return _both_ways(logits, identity_targets(labels))


def sdm(logits: Tensor, labels: Tensor, epsilon: float = 1e-8) -> Tensor:
    """IRRA's similarity distribution matching."""
    targets = identity_targets(labels)
    return _reverse_kl(logits, targets, epsilon) + _reverse_kl(logits.T, targets, epsilon)


def r_itc(logits: Tensor, labels: Tensor) -> Tensor:
    """TBPS-CLIP's reverse divergence: `sdm` with a larger epsilon, averaged over the directions."""
    return sdm(logits, labels, 0.01) / 2


def n_itc(logits: Tensor, teacher_logits: Tensor, labels: Tensor, softness: float) -> Tensor:
    """TBPS-CLIP's N: targets are the identities, mixed with a second pass's predictions."""
    targets = identity_targets(labels)
    teacher = teacher_logits.detach()
    image_to_text = F.cross_entropy(logits, targets.lerp(teacher.softmax(1), softness))
    return (image_to_text + F.cross_entropy(logits.T, targets.lerp(teacher.T.softmax(1), softness))) / 2


def c_itc(image: Tensor, text: Tensor) -> Tensor:
    """TBPS-CLIP's cyclic loss: the two modalities should share one geometry."""
    across = cosines(image, text)
    return (F.mse_loss(cosines(image, image), cosines(text, text)) + F.mse_loss(across, across.T)) / 4


def image_nce(images: Tensor, labels: Tensor, temperature: float) -> Tensor:
    """Each image picks the others of its label from the batch. One that has none is only a negative."""
    itself = torch.eye(len(images), dtype=torch.bool, device=images.device)
    positives = same_identity(labels) & ~itself
    log_p = (cosines(images, images) / temperature).masked_fill(itself, -1e9).log_softmax(1)
    counts = positives.sum(1)
    return -(log_p.where(positives, 0).sum(1) / counts.clamp_min(1)).sum() / counts.count_nonzero().clamp_min(1)


def centre_nce(features: Tensor, labels: Tensor, centres: Tensor, temperature: float) -> Tensor:
    """Each feature picks its identity's other features, and its centre, from all the other features and centres.

    `centres` [identities, D] are unit vectors, or zero where an identity has none yet. Positives do not compete with
    each other: each costs -log(e^positive / (e^positive + sum e^negative)).
    """
    itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    is_own = torch.cat([same_identity(labels), labels[:, None] == torch.arange(len(centres), device=labels.device)], 1)
    counts = torch.cat([~itself, centres.any(1).expand(len(labels), -1)], dim=1)
    logits = cosines(features, torch.cat([features, centres])) / temperature
    positives = is_own & counts
    negatives = logits.masked_fill(is_own | ~counts, -1e9).logsumexp(1, keepdim=True)
    return (F.softplus(negatives - logits).where(positives, 0).sum(1) / positives.sum(1).clamp_min(1)).mean()


def binding(image: Tensor, text: Tensor, swapped: Tensor, is_swapped: Tensor, scale: float | Tensor) -> Tensor:
    """Each image prefers its caption to that caption with its colours swapped, where it has one (NegCLIP)."""
    margins = F.cosine_similarity(image, text) - F.cosine_similarity(image, swapped)
    return F.softplus(-scale * margins).where(is_swapped, 0).sum() / is_swapped.sum().clamp_min(1)


def triplet_alignment(scores: Tensor, labels: Tensor, margin: float, temperature: float) -> Tensor:
    """RDE's triplet alignment loss for each pair, [B]. A pair with no negative in the batch has 0."""
    same = same_identity(labels)

    def hinge(a: Tensor) -> Tensor:
        weights = (a.detach() / temperature).masked_fill(~same, -torch.inf).softmax(1)
        hardest = temperature * (a / temperature).masked_fill(same, -1e9).logsumexp(1)
        return F.relu(margin - (weights * a).sum(1) + hardest)

    return hinge(scores) + hinge(scores.T)


def imitation(image: Tensor, target: Tensor, captions: Tensor | None, scale: float | Tensor) -> Tensor:
    """Draws each image's feature toward its target, as a student learns from its teacher.

        10 (1 - cos(image, target)) + KL(softmax(scale target C^T) || softmax(scale image C^T))

    The targets and the `captions` C are unit vectors. The second term stresses the directions that sentences use.
    """
    image = F.normalize(image, dim=1)
    loss = FEATURE_WEIGHT * (1 - (image * target).sum(1)).mean()
    if captions is None:
        return loss
    own, wanted = ((scale * x @ captions.T).log_softmax(1) for x in (image, target))
    return loss + F.kl_div(own, wanted, reduction="batchmean", log_target=True)
