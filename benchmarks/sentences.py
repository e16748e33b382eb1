"""Measures how a search treats a data set's descriptions: its verdicts, its ranking, and a liked picture.

    python benchmarks/sentences.py --model_path runs/best --image_dir DATA

docs/sentences.md explains the figures.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import torch

import tbps
from tbps.datasets.annotations import load_annotations
from tbps.evaluation.calibration import fitted_limits
from tbps.evaluation.evaluator import ScoredSplit, evaluate
from tbps.evaluation.split import EvalSplit, eval_split
from tbps.evaluation.table import ScoreTable
from tbps.inference.encoder import Arrays, BaseEncoder
from tbps.inference.language.description import Description, Prompts
from tbps.search.index import SAMPLED_ROWS
from tbps.search.query import blend

GALLERY = 20
GALLERIES = 10  # for each description
LIKED_QUERIES = 200


class Encoded(NamedTuple):
    """A split's descriptions, each with its person, and its pictures."""

    described: list[tuple[Description, int]]
    as_typed: np.ndarray  # the embeddings of the descriptions
    images: np.ndarray
    people: np.ndarray  # one for each of the `images`


def encode(model: BaseEncoder, split: EvalSplit, most: int, saved: Path | None = None) -> Encoded:
    """Encodes every picture, and a sample of at `most` so many descriptions, unless their features are `saved`."""
    pairs = np.random.default_rng(0).permutation(len(split.captions))[:most].tolist()
    if saved:
        images, texts = np.load(saved)["image"], np.load(saved)["text"][pairs]
    else:
        images = np.asarray(model.encode_images([split.image_root / path for path in split.paths])["embedding"])
        texts = model.embed_texts([split.captions[pair] for pair in pairs])["embedding"]
    prompts = Prompts(model)
    described = []
    for pair, vector in zip(pairs, texts, strict=True):
        text: Arrays = {"embedding": vector[None]}
        description = Description(split.captions[pair], model, prompts, model.checks_outfits, text)
        described.append((description, int(split.labels[pair])))
    return Encoded(described, texts, images, split.image_labels)


def scored_split(model: BaseEncoder, split: EvalSplit, saved: Path | None) -> ScoredSplit:
    """Scores a split as a training run's validation does, from its `saved` features if there are any."""
    if not saved:
        return evaluate(model, split)
    images, texts = (torch.from_numpy(np.load(saved)[side]) for side in ("image", "text"))
    table = ScoreTable(
        score=lambda texts, images: texts["embedding"] @ images["embedding"].T,
        encode_batch=lambda rows: {"embedding": texts[list(rows)]},
        captions=split.caption_order.tolist(),
        batch_size=256,
        images={"embedding": images[split.image_order]},
    )
    return ScoredSplit(split, table, None)


def search_scores(description: Description, images: np.ndarray) -> np.ndarray:
    return images @ description.vector + description.correction(images)


def percent(values: Any) -> float | None:
    return round(100 * float(np.mean(values)), 1) if len(values) else None


def galleries(person: int, people: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """Draws galleries with one picture of each of 20 people. Every second one has the `person`."""
    for number in range(GALLERIES):
        pictures = generator.permutation(len(people))
        pictures = generator.permutation(pictures[np.unique(people[pictures], return_index=True)[1]])
        is_own = people[pictures] == person
        yield np.concatenate([pictures[is_own][: number % 2], pictures[~is_own]])[:GALLERY]


def verdicts(data: Encoded) -> dict[str, Any]:
    """Judges the first match in galleries of 20 people, of which half lack the described one."""
    generator = np.random.default_rng(1)
    found = []
    for description, person in data.described:
        for gallery in galleries(person, data.people, generator):
            first = gallery[search_scores(description, data.images[gallery]).argmax()]
            (verdict,) = description.verdicts(data.images[[first]])
            found.append((data.people[first] == person, verdict.fits))
    return {
        "searches": len(found),
        "first_is_right": percent([is_right for is_right, _ in found]),
        "right_said_not_to_fit": percent([fits is False for is_right, fits in found if is_right]),
        "verdicts_that_are_right": percent([fits == is_right for is_right, fits in found if fits is not None]),
        "with_a_verdict": percent([fits is not None for _, fits in found]),
        "said_to_fit": percent([fits is True for _, fits in found]),
    }


def average_precision(scores: np.ndarray, is_right: np.ndarray) -> float:
    ranks = np.flatnonzero(is_right[np.argsort(-scores)]) + 1
    return float((np.arange(1, len(ranks) + 1) / ranks).mean())


def ranking(data: Encoded) -> dict[str, Any]:
    """Gives the mAP of the embeddings' dot product, for each description as it was typed and as a search takes it."""
    plain, searched = [], []
    for (description, person), typed in zip(data.described, data.as_typed, strict=True):
        plain.append(average_precision(data.images @ typed, data.people == person))
        searched.append(average_precision(search_scores(description, data.images), data.people == person))
    return {"plain_mAP": percent(plain), "search_mAP": percent(searched)}


def liking(data: Encoded) -> dict[str, Any]:
    """Gives the mAP of a person's other pictures, before and after the one that ranks highest is liked."""
    sample = data.images[:: len(data.images) // SAMPLED_ROWS + 1]
    before, after = [], []
    for description, person in data.described[:LIKED_QUERIES]:
        is_right = data.people == person
        if is_right.sum() > 1:
            scores = search_scores(description, data.images)
            liked = np.where(is_right, scores, -np.inf).argmax()
            weights = blend(description.vector + description.negation_offset, [data.images[liked]], [], sample)
            blended = weights.text_weight * scores + data.images @ weights.examples
            others = np.arange(len(scores)) != liked
            before.append(average_precision(scores[others], is_right[others]))
            after.append(average_precision(blended[others], is_right[others]))
    return {"others_mAP": percent(before), "others_mAP_with_a_like": percent(after)}


def measure(data: Encoded) -> dict[str, Any]:
    return {"descriptions": len(data.described), **verdicts(data), **ranking(data), **liking(data)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model_path")
    source.add_argument("--backbone")
    parser.add_argument("--image_size")
    parser.add_argument("--image_dir", required=True)
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--descriptions", type=int, default=2000, help="the most to use (default: 2000)")
    parser.add_argument("--fit", action="store_true", help="first fit limits on the validation split, as training does")
    parser.add_argument("--features", type=Path, help="what `tbps test --save_features` wrote for --split")
    parser.add_argument("--val_features", type=Path, help="likewise for the validation split, which --fit uses")
    parser.add_argument("--readings", action="store_true", help="also list how each negation was read")
    options = parser.parse_args(arguments)
    flags = {name: value for name in ("model_path", "backbone", "image_size") if (value := getattr(options, name))}
    model = tbps.load_model(**flags)
    annotations = load_annotations(options.image_dir)
    if options.fit:
        held_out = scored_split(model, eval_split(annotations, "val"), options.val_features)
        model.verdict_limits = fitted_limits(held_out, model)._asdict()
    data = encode(model, eval_split(annotations, options.split), options.descriptions, options.features)
    result = {"limits": model.verdict_limits or "cautious", **measure(data)}
    if options.readings:
        understood = [description.understood for description, _ in data.described]
        result["readings"] = [str(one) for one in understood if one.unwanted or one.left_out]
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
