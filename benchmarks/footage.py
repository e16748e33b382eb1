"""Indexing a real video, given by --video, with DETR and untuned SigLIP 2. These download their models."""

import csv
import json
import shutil
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

import tbps
from benchmarks.common import DEVICE, ROOT, race, run_python
from tbps.footage.detection import Detection, overlaps
from tbps.footage.scanning import scan_video
from tbps.footage.tracking import WalkTracker
from tbps.footage.video import Video
from tbps.models.hub import quiet_transformers
from tbps.settings.footage_defaults import DEFAULT_DETECTOR, DEFAULT_FPS

BACKBONE = "google/siglip2-base-patch16-224"


def _sampled(video: Path) -> Any:
    with av.open(str(video)) as container:
        stride = round(float(container.streams.video[0].average_rate or 25) / DEFAULT_FPS)
        yield from ((n, frame.to_image()) for n, frame in enumerate(container.decode(video=0)) if n % stride == 0)


def video_rate(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The plain side detects in every sampled frame, at the frame's own size, and encodes every box in fp32."""
    video, precision = Path(flags["video"]), flags["precision"]
    with quiet_transformers() as library:
        processor = library.AutoImageProcessor.from_pretrained(DEFAULT_DETECTOR)
        detr = library.AutoModelForObjectDetection.from_pretrained(DEFAULT_DETECTOR).to(DEVICE)
    model, plain_model = (tbps.load_model(backbone=BACKBONE, precision=one) for one in (precision, "fp32"))
    detector, found = tbps.load_detector(precision=precision), dict[str, Any]()

    @torch.no_grad()
    def plain() -> None:
        for number, image in _sampled(video):
            outputs = detr(**processor(image, do_resize=False, return_tensors="pt").to(DEVICE))
            (one,) = processor.post_process_object_detection(outputs, detector.threshold, [image.size[::-1]])
            boxes = one["boxes"][one["labels"] == detr.config.label2id["person"]].cpu().numpy()
            found[f"frame {number}"] = boxes
            if len(boxes):
                plain_model.encode_images([image.crop(box) for box in boxes.round().tolist()])

    with tempfile.TemporaryDirectory() as folder:

        def tuned() -> None:
            shutil.rmtree(Path(folder, "index"), ignore_errors=True)
            found["index"] = tbps.Index.build(video, Path(folder, "index"), model, detect=True, detector=detector)

        result = race(plain, tuned, repeats)
        kept = found.pop("index").search("a person", 10**6, every_sighting=True)
    if np.mean([overlaps(np.array([m.box]), found[f"frame {m.frame}"]).max(initial=0) > 0.8 for m in kept]) < 0.95:
        raise SystemExit("The plain and tuned versions found different people.")
    return result | {"crops_encoded": {"plain": sum(map(len, found.values())), "tuned": len(kept)}}


def video_memory(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The peak of the whole command, in GB, for the video and for one that repeats it ten times."""
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            _repeat(Path(flags["video"]), times, path := Path(folder, f"{times}.avi"))
            options = ("--detect", "--fps", 1, "--backbone", BACKBONE, "--precision", flags["precision"])
            output, seconds, peak = run_python(ROOT, "-m", "tbps", "index", path, *options, "--out", f"{path}.index")
            peaks[f"{times}x"] = {"peak_gb": peak, "seconds": seconds, "found": output.rpartition(": ")[2]}
    return peaks


def _repeat(video: Path, times: int, path: Path) -> None:
    with av.open(str(path), "w") as out, av.open(str(video)) as source:
        stream = out.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for number in range(times * len(packets)):
            packet = av.Packet(bytes(original := packets[number % len(packets)]))
            packet.stream, packet.time_base, packet.is_keyframe = stream, original.time_base, original.is_keyframe
            packet.pts = packet.dts = number * (original.duration or 1)
            out.mux(packet)


def video_quality(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Against boxes.csv (frame, track, person, left, top, right, bottom) and captions.json, beside the video."""
    video, truth = Path(flags["video"]), defaultdict[int, list[dict[str, str]]](list)
    for row in csv.DictReader(video.with_name("boxes.csv").read_text().splitlines()):
        truth[int(row["frame"])].append(row)

    def who(frame: int, boxes: list[Any]) -> dict[Any, str]:
        """The person of each box that overlaps a true one by half. A true box is used once."""
        true = np.array([[float(row[side]) for side in ("left", "top", "right", "bottom")] for row in truth[frame]])
        shared = overlaps(np.array(boxes), true.reshape(-1, 4))
        pairs = zip(*linear_sum_assignment(-shared), strict=True)
        return {boxes[ours]: truth[frame][theirs]["person"] for ours, theirs in pairs if shared[ours, theirs] >= 0.5}

    detector = tbps.load_detector(flags["detector"], precision=flags["precision"])
    with Video(video) as opened:
        stretches = scan_video(opened, Detection(detector), WalkTracker(Detection(detector), 10**6))
        tracks = [track for stretch in stretches for track in stretch.tracks]
    boxes = defaultdict(list)
    for one in (one for track in tracks for one in track.sightings):
        boxes[one.mark and one.mark.frame].append(one.box)
    people = {frame: who(frame or 0, found) for frame, found in boxes.items()}
    shown = [Counter(people[one.mark and one.mark.frame].get(one.box) for one in track.sightings) for track in tracks]
    unmatched = sum(counts.pop(None, 0) for counts in shown)
    matched = sum(counts.total() for counts in shown)
    purities = [max(counts.values()) / counts.total() for counts in shown if counts]

    with tempfile.TemporaryDirectory() as folder:
        model = tbps.load_model(backbone=BACKBONE, precision=flags["precision"])
        index = tbps.Index.build(video, Path(folder), model, detect=True, detector=detector)
        captions = json.loads(video.with_name("captions.json").read_text())
        firsts = {person: index.search(caption, 1)[0] for person, caption in captions.items()}
    return {
        "boxes_found": matched / sum(len(truth[number]) for number, _ in _sampled(video)),
        "boxes_without_a_true_one": unmatched / (matched + unmatched),
        "tracks": len(tracks),
        "purity": sum(max(counts.values(), default=0) for counts in shown) / matched,
        "purity_of_the_mean_track": float(np.mean(purities)),
        "purity_of_the_worst_tracks": sorted(purities)[:5],
        "captions_right": [one for one, m in firsts.items() if who(m.frame or 0, [m.box]).get(m.box) == one],
    }
