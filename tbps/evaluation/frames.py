"""Scores search in whole frames by the field's protocol. The gallery is whatever a detector finds."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tbps.datasets.digests import SeenImages, content_digests, digest
from tbps.datasets.frames import Frames, TrueBox
from tbps.datasets.images import load_image
from tbps.evaluation.metrics import Gallery, intervals, summarise
from tbps.evaluation.provenance import People
from tbps.footage.detection import Detector, overlaps
from tbps.footage.scanning import scan_pictures
from tbps.inference.protocol import Arrays, Embedder
from tbps.inference.reranking import rescore_shortlist
from tbps.utils.errors import UserError
from tbps.utils.logs import progress
from tbps.utils.results import Result

NEVER = 2**62  # the rank of a person whom the detector missed everywhere


class Detections(NamedTuple):
    """Everyone who was found in the frames."""

    boxes: np.ndarray  # [detections, 4]
    of_frame: dict[str, range]


def least_overlap(box: TrueBox) -> float:
    """The intersection over union that a hit needs. A small box needs less, since a few pixels matter more to it."""
    width, height = box[2] - box[0], box[3] - box[1]
    return min(0.5, width * height / ((width + 10) * (height + 10)))


def candidates(targets: dict[str, TrueBox], detections: Detections) -> Iterator[np.ndarray]:
    """For each frame that holds the person, the detections that overlap their box enough."""
    for path, box in targets.items():
        rows = np.array(detections.of_frame[path], int)
        yield rows[overlaps(np.array([box]), detections.boxes[rows])[0] >= least_overlap(box)]


def rank_detections(scores: np.ndarray, targets: dict[str, TrueBox], detections: Detections) -> np.ndarray:
    """One query's first rank, AP and INP, as `Gallery.rank` gives them.

    A frame has at most one hit: its best-scoring candidate. AP is scaled by the share of the boxes that were hit, and
    INP is 0 unless all were.
    """
    hits = [rows[scores[rows].argmax()] for rows in candidates(targets, detections) if len(rows)]
    if not hits:
        return np.array([NEVER, 0, 0])
    is_hit = np.isin(np.arange(len(scores)), hits)
    return Gallery(is_hit).rank(scores[None], [True])[0] * (1, len(hits) / len(targets), len(hits) == len(targets))


def _detect(frames: Frames, model: Embedder, detector: Detector) -> tuple[Detections, Arrays]:
    boxes, of_frame, parts = list[Any](), {}, []
    for start in progress(range(0, len(frames.paths), detector.batch_size), "Finding people"):
        paths, crops = frames.paths[start : start + detector.batch_size], []
        pictures = [load_image(frames.image_root / path) for path in paths]
        for path, found in zip(paths, scan_pictures(pictures, detector), strict=True):
            of_frame[path] = range(len(boxes), len(boxes) + len(found))
            boxes += [one.box for one in found]
            crops += [one.crop for one in found if one.crop]
        parts += [model.embed_images(crops)] if crops else []
    if not parts:
        raise UserError("The detector found nobody in any frame. Lower --detection_threshold, or change --detector.")
    features = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return Detections(np.array(boxes), of_frame), features


def _scorer(model: Embedder, features: Arrays) -> Callable[[str], np.ndarray]:
    def score(caption: str) -> np.ndarray:
        text = model.embed_texts([caption])
        scores = features["embedding"] @ text["embedding"][0]
        if model.rescores:
            places, rescored = rescore_shortlist(
                scores,
                model.shortlist or len(scores),
                lambda rows: model.rescore(text, {name: array[rows] for name, array in features.items()}),
            )
            scores += rescored.min() - scores.max() - 1  # the others rank behind the shortlist
            scores[places] = rescored
        return scores

    return score


def _content(frames: Frames, people: list[str]) -> People:
    """Each person is known by their captions and boxes, and by all the frames, since those are the gallery."""
    contents = dict(zip(frames.paths, content_digests(frames.image_root, frames.paths).tolist(), strict=True))
    gallery = digest(repr(sorted(contents.values())).encode())
    facts = {one: [repr((gallery, contents[path], box)) for path, box in frames.boxes[one].items()] for one in people}
    for person, text in frames.queries:
        facts[person].append(text)
    return People(dict(enumerate(facts.values())))


def evaluate_frames(frames: Frames, model: Embedder, detector: Detector, seen: SeenImages) -> Result:
    """Text to image only. `seen` is what the model was trained on."""
    detections, features = _detect(frames, model, detector)
    score = _scorer(model, features)
    queries = progress(frames.queries, "Ranking")
    ranked = np.array([rank_detections(score(text), frames.boxes[person], detections) for person, text in queries])
    people, labels = np.unique([person for person, _ in frames.queries], return_inverse=True)
    found = [bool(len(rows)) for person in people for rows in candidates(frames.boxes[person], detections)]

    content = _content(frames, people.tolist())
    return {
        "t2i": summarise(ranked),
        "intervals": {"t2i": intervals(ranked, labels)},
        "captions": len(frames.queries),
        "images": len(frames.paths),
        "detections": len(detections.boxes),
        "boxes_found": 100 * float(np.mean(found)),
        "data_digest": content.digest,
        "per_identity": content.per_identity(ranked, labels),
        # A crop that was trained on cannot be recognised within its frame.
        "seen_in_training": {"images": 0, "identities": 0} if seen.complete and not len(seen.digests) else None,
        "cut_captions": sum(bool(model.cut_warning(text)) for _, text in frames.queries),
    }
