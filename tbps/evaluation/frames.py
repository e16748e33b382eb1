"""Scores search in whole frames by the field's protocol. The gallery is whatever a detector finds."""

from itertools import count

import numpy as np

from tbps.datasets.frames import Frames, TrueBox
from tbps.datasets.images import load_image
from tbps.datasets.seen import SeenImages
from tbps.evaluation.evaluator import add_scoring
from tbps.evaluation.metrics import Gallery, Ranking, make_result
from tbps.evaluation.split import Identities
from tbps.footage.detection import Detector, box_iou
from tbps.footage.scanning import scan_pictures
from tbps.inference.encoder import Arrays, BaseEncoder
from tbps.inference.reranking import rerank_in_place, second_stages
from tbps.utils import Result, UserError, chunks, digest, progress

NEVER = 2**62  # the rank of a person whom the detector missed everywhere

Detections = dict[str, dict[int, TrueBox]]  # for each frame, its boxes by their rows in the gallery


def least_overlap(box: TrueBox) -> float:
    """Gives the IoU that a hit needs. A small box needs less, since a few pixels matter more to it."""
    width, height = box[2] - box[0], box[3] - box[1]
    return min(0.5, width * height / ((width + 10) * (height + 10)))


def candidates(target: TrueBox, found: dict[int, TrueBox]) -> np.ndarray:
    """Gives the rows of those of a frame's detections that overlap the person's box enough."""
    overlaps = box_iou(np.array([target]), np.reshape(list(found.values()), (-1, 4)))[0]
    return np.array(list(found), int)[overlaps >= least_overlap(target)]


def rank_detections(scores: np.ndarray, targets: list[np.ndarray]) -> np.ndarray:
    """Gives one query's first rank, AP and INP.

    `targets` holds the `candidates` of each frame that the person is in. A frame has at most one hit: its best-scoring
    candidate. AP is scaled by the share of the boxes that were hit, and INP is 0 unless all were.
    """
    hits = [rows[scores[rows].argmax()] for rows in targets if len(rows)]
    if not hits:
        return np.array([NEVER, 0, 0])
    is_hit = np.isin(np.arange(len(scores)), hits)
    return Gallery(is_hit).rank(scores[None], [True])[0, :3] * (1, len(hits) / len(targets), len(hits) == len(targets))


def evaluate_frames(
    frames: Frames, digests: np.ndarray, encoder: BaseEncoder, detector: Detector, seen: SeenImages
) -> Result:
    """Scores text to image on whole frames. `digests` are of their files. `seen` is what the model was trained on."""
    detections, gallery = _detect(frames, encoder, detector)
    people, labels = np.unique([person for person, _ in frames.queries], return_inverse=True)
    targets = {one: [candidates(box, detections[path]) for path, box in frames.boxes[one].items()] for one in people}
    stages = second_stages(encoder)
    ranked = []
    for person, caption in progress(frames.queries, "Ranking"):
        text = encoder.embed_texts([caption])
        scores = gallery["embedding"] @ text["embedding"][0]
        rerank_in_place(scores, stages, text, gallery)
        ranked.append(rank_detections(scores, targets[person]))
    ranking = Ranking(np.array(ranked), labels)

    result = make_result({"t2i": ranking}, len(frames.paths))
    result["detections"] = len(gallery["embedding"])
    result["boxes_found"] = 100 * float(np.mean([len(rows) > 0 for own in targets.values() for rows in own]))
    result["cut_captions"] = encoder.tokenizer.count_cut((text for _, text in frames.queries), encoder.max_length)
    _identities(frames, digests, people.tolist(), seen).add_to(result, ranking)
    add_scoring(result, encoder, {"detector": detector.name, "detection_threshold": detector.threshold})
    return result


def _detect(frames: Frames, encoder: BaseEncoder, detector: Detector) -> tuple[Detections, Arrays]:
    """Finds everyone in the frames, and encodes their crops."""
    detections: Detections = {}
    rows = count()
    batches = []
    for paths in progress(chunks(frames.paths, detector.batch_size), "Finding people"):
        found = scan_pictures([load_image(frames.image_root / path) for path in paths], detector)
        for path, people in zip(paths, found, strict=True):
            detections[path] = {next(rows): person.box for person in people if person.box}
        crops = [person.crop for people in found for person in people if person.crop]
        batches += [encoder.embed_images(crops)] if crops else []
    if not batches:
        raise UserError("The detector found nobody in any frame. Lower --detection_threshold, or change --detector.")
    return detections, {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _identities(frames: Frames, digests: np.ndarray, people: list[str], seen: SeenImages) -> Identities:
    """Describes each person by their captions and boxes, and by all the frames, since those are the gallery."""
    contents = dict(zip(frames.paths, digests.tolist(), strict=True))
    gallery = digest(repr(sorted(contents.values())).encode())
    facts = {one: [repr((gallery, contents[path], box)) for path, box in frames.boxes[one].items()] for one in people}
    for person, text in frames.queries:
        facts[person].append(text)
    is_untrained = seen.complete and not len(seen.digests)  # a crop cannot be recognised within its frame
    return Identities(dict(enumerate(facts.values())), {"images": 0, "identities": 0} if is_untrained else None)
