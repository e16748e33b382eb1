"""Scoring, ranking and searching, on generated features."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import plain
from benchmarks.common import DEVICE, agreement, caption_lengths, in_own_process, peak_gigabytes, race, seconds
from tbps.evaluation.metrics import retrieval_metrics
from tbps.evaluation.table import ScoreTable
from tbps.methods.nafs.local_scoring import local_score as tuned_local_score

WIDTH = 768
CUHK_CAPTIONS = 6156
CUHK_IMAGES = 3074
ICFG_PAIRS = 19848


def _unit_lengths(count: int) -> torch.Tensor:
    """Words, their punctuation, the start and end tokens, and NAFS's three further units."""
    return torch.tensor([min(101, round(1.1 * words) + 6) for words in caption_lengths(count)], device=DEVICE)


@torch.no_grad()
def local_score(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    torch.manual_seed(0)
    inputs = (*torch.randn(2, 400, 6, WIDTH, device=DEVICE), *torch.randn(2, 128, 101, WIDTH, device=DEVICE))
    query, image_value, key, text_value = inputs

    def run(score: Any) -> torch.Tensor:
        return score(query, image_value, key, text_value, _unit_lengths(128))

    difference = agreement(run(plain.local_score), run(tuned_local_score), 1e-5)
    return race(lambda: run(plain.local_score), lambda: run(tuned_local_score), repeats) | {"difference": difference}


def metrics(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    torch.manual_seed(0)
    identities = torch.randint(1000, (ICFG_PAIRS,))
    scores = torch.randn(ICFG_PAIRS, ICFG_PAIRS)
    for row, identity in zip(scores, identities, strict=True):
        row[identities == identity] += 2
    found = {}

    def run(name: str, function: Any, queries: int = ICFG_PAIRS) -> None:
        found[name] = list(function(scores[:queries], identities[:queries], identities).values())

    run("plain", plain.metrics, 1000)
    run("tuned", retrieval_metrics, 1000)
    result = race(lambda: run("plain", plain.metrics), lambda: run("tuned", retrieval_metrics), repeats)
    return result | {"difference": agreement(found["plain"], found["tuned"], 1e-3)}


def evaluation_cost(images: int, reranking: bool, local: bool) -> dict[str, float]:
    """From features to metrics in both directions, for CUHK-PEDES's captions against this many images."""
    gallery = {"embedding": F.normalize(torch.randn(images, WIDTH), dim=1)}
    batches = [{"embedding": part} for part in F.normalize(torch.randn(CUHK_CAPTIONS, WIDTH), dim=1).split(16)]
    if local:
        gallery["query"], gallery["value"] = torch.randn(2, images, 6, WIDTH)
        for batch, lengths in zip(batches, _unit_lengths(CUHK_CAPTIONS).cpu().sort().values.split(16), strict=True):
            batch["lengths"] = lengths
            batch["key"], batch["value"] = torch.randn(2, len(lengths), int(lengths.max()), WIDTH)

    def score(texts: Any, images: Any) -> torch.Tensor:
        texts, images = ({name: tensor.to(DEVICE) for name, tensor in side.items()} for side in (texts, images))
        scores = texts["embedding"] @ images["embedding"].T
        if local:
            scores += tuned_local_score(
                images["query"], images["value"], texts["key"], texts["value"], texts["lengths"]
            )
        return scores.cpu()

    labels = np.arange(CUHK_CAPTIONS) % 1000, np.arange(images) % 1000
    before = peak_gigabytes()
    table = ScoreTable(score, lambda rows: batches[rows[0] // 16], range(CUHK_CAPTIONS), 16, gallery)
    taken = seconds(lambda: table.rank(*labels, 1.0 if reranking else None))
    return {"seconds": taken, "gb_beyond_features": peak_gigabytes() - before}


def growth(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    cases = {
        f"{scale}x gallery{', re-ranked' if reranking else ''}": (scale * CUHK_IMAGES, reranking, False)
        for reranking in (False, True)
        for scale in (1, 10)
    }
    cases["1x gallery, NAFS's local score"] = (CUHK_IMAGES, False, True)
    return {name: in_own_process(evaluation_cost, *arguments) for name, arguments in cases.items()}
