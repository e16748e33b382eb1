"""Scores search in whole frames by the field's protocol. The gallery is whatever a detector finds."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tbps.datasets.annotations import Frames, TrueBox
from tbps.datasets.images import load_image
from tbps.datasets.scan import SeenImages, digest
from tbps.evaluation.evaluator import add_scoring
from tbps.evaluation.metrics import Gallery, Ranking, make_result
from tbps.evaluation.split import Identities
from tbps.footage.detection import Detector, box_iou
from tbps.footage.scanning import scan_pictures
from tbps.inference.encoder import Arrays, BaseEncoder, chunks
from tbps.inference.reranking import rerank_in_place, second_stages
from tbps.utils.errors import UserError
from tbps.utils.logs import progress
from tbps.utils.results import Result

NEVER = 2**62  # the rank of a person whom the detector missed everywhere


class Detections(NamedTuple):
    """Everyone who was found in the frames."""

    boxes: np.ndarray  # [detections, 4]
    of_frame: dict[str, range]


def least_overlap(box: TrueBox) -> float:
    """Gives the IoU that a hit needs. A small box needs less, since a few pixels matter more to it."""
    width, height = box[2] - box[0], box[3] - box[1]
    return min(0.5, width * height / ((width + 10) * (height + 10)))


def candidates(targets: dict[str, TrueBox], detections: Detections) -> Iterator[np.ndarray]:
    """Yields, for each frame that holds the person, the detections that overlap their box enough."""
    for path, box in targets.items():
        rows = np.array(detections.of_frame[path], int)
        yield rows[box_iou(np.array([box]), detections.boxes[rows])[0] >= least_overlap(box)]


def rank_detections(scores: np.ndarray, targets: dict[str, TrueBox], detections: Detections) -> np.ndarray:
    """Gives one query's first rank, AP and INP.

    A frame has at most one hit: its best-scoring candidate. AP is scaled by the share of the boxes that were hit, and
    INP is 0 unless all were.
    """
    hits = [rows[scores[rows].argmax()] for rows in candidates(targets, detections) if len(rows)]
    if not hits:
        return np.array([NEVER, 0, 0])
    is_hit = np.isin(np.arange(len(scores)), hits)
    return Gallery(is_hit).rank(scores[None], [True])[0, :3] * (1, len(hits) / len(targets), len(hits) == len(targets))


def evaluate_frames(
    frames: Frames, digests: np.ndarray, encoder: BaseEncoder, detector: Detector, seen: SeenImages
) -> Result:
    """Scores text to image on whole frames. `digests` are of their files. `seen` is what the model was trained on."""
    detections, gallery = _detect(frames, encoder, detector)
    stages = second_stages(encoder)
    ranked = []
    for person, caption in progress(frames.queries, "Ranking"):
        text = encoder.embed_texts([caption])
        scores = gallery["embedding"] @ text["embedding"][0]
        rerank_in_place(scores, stages, text, gallery)
        ranked.append(rank_detections(scores, frames.boxes[person], detections))
    people, labels = np.unique([person for person, _ in frames.queries], return_inverse=True)
    ranking = Ranking(np.array(ranked), labels)
    found = [bool(len(rows)) for person in people for rows in candidates(frames.boxes[person], detections)]
    identities = _identities(frames, digests, people.tolist())

    result = make_result({"t2i": ranking}, len(frames.paths))
    result |= {
        "detections": len(detections.boxes),
        "boxes_found": 100 * float(np.mean(found)),
        "data_digest": identities.digest,
        "per_identity": identities.per_identity(ranking),
        # A crop that was trained on cannot be recognised within its frame.
        "seen_in_training": {"images": 0, "identities": 0} if seen.complete and not len(seen.digests) else None,
        "cut_captions": sum(encoder.cuts(caption) for _, caption in frames.queries),
    }
    add_scoring(result, encoder, {"detector": detector.name, "detection_threshold": detector.threshold})
    return result


def _detect(frames: Frames, encoder: BaseEncoder, detector: Detector) -> tuple[Detections, Arrays]:
    """Finds everyone in the frames, and encodes their crops."""
    boxes: list[object] = []
    of_frame = {}
    batches = []
    for paths in progress(chunks(frames.paths, detector.batch_size), "Finding people"):
        found = scan_pictures([load_image(frames.image_root / path) for path in paths], detector)
        crops = []
        for path, people in zip(paths, found, strict=True):
            of_frame[path] = range(len(boxes), len(boxes) + len(people))
            boxes += [person.box for person in people]
            crops += [person.crop for person in people if person.crop]
        batches += [encoder.embed_images(crops)] if crops else []
    if not batches:
        raise UserError("The detector found nobody in any frame. Lower --detection_threshold, or change --detector.")
    features = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return Detections(np.array(boxes), of_frame), features


def _identities(frames: Frames, digests: np.ndarray, people: list[str]) -> Identities:
    """Describes each person by their captions and boxes, and by all the frames, since those are the gallery."""
    contents = dict(zip(frames.paths, digests.tolist(), strict=True))
    gallery = digest(repr(sorted(contents.values())).encode())
    facts = {one: [repr((gallery, contents[path], box)) for path, box in frames.boxes[one].items()] for one in people}
    for person, text in frames.queries:
        facts[person].append(text)
    return Identities(dict(enumerate(facts.values())))
