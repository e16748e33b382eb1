"""Indexing a real video, given by --video, with untuned SigLIP 2. These download their models."""

import csv
import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import av
import numpy as np
from scipy.optimize import linear_sum_assignment

import tbps
from benchmarks.common import ROOT, run_python, unpack_release
from tbps.footage.detection import Detection, box_iou
from tbps.footage.scanning import scan_video
from tbps.footage.tracking import Tracker
from tbps.footage.video import Video
from tbps.settings.scopes import DEFAULT_FPS

BACKBONE = "google/siglip2-base-patch16-224"
RELEASE = "dd64ac5"


def _sampled_numbers(video: Path) -> list[int]:
    """The numbers of the frames that an index looks at."""
    with av.open(str(video)) as container:
        stride = round(float(container.streams.video[0].average_rate or 25) / DEFAULT_FPS)
        return [number for number, _ in enumerate(container.decode(video=0)) if number % stride == 0]


def video_command(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The whole of `tbps index`, start-up included, beside the last release with the same detector."""
    untuned = ("--backbone", BACKBONE, "--precision", flags["precision"])
    detector = ("--detector", file.resolve() if (file := Path(flags["detector"])).exists() else flags["detector"])
    with tempfile.TemporaryDirectory() as folder:
        sides: dict[str, tuple[Path, tuple[object, ...]]] = {
            "release": (unpack_release(RELEASE, Path(folder, "code")), untuned + detector),
            "tbps": (ROOT, untuned + detector),
        }
        if "small_model" in flags:
            sides["small"] = ROOT, ("--model_path", flags["small_model"], *detector)
        runs = defaultdict[str, list[tuple[float, float]]](list)
        for repeat in range(repeats):
            for name, (code, options) in sides.items():
                command = ("-m", "tbps", "index", flags["video"], "--out", Path(folder, f"{name} {repeat}"))
                runs[name].append(run_python(code, *command, "--detect", *options)[1:])
            runs["nothing new"].append(run_python(ROOT, *command)[1:])
    medians = {name: np.median(own, axis=0).tolist() for name, own in runs.items()}
    return {
        name: {"seconds": s, "peak_gb": gb, "ratio": medians["release"][0] / s} for name, (s, gb) in medians.items()
    }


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
            packet.stream = stream
            packet.time_base = original.time_base
            packet.is_keyframe = original.is_keyframe
            packet.pts = packet.dts = number * (original.duration or 1)
            out.mux(packet)


def video_quality(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Against boxes.csv (frame, track, person, left, top, right, bottom) and captions.json, beside the video."""
    video = Path(flags["video"])
    truth = defaultdict[int, list[dict[str, str]]](list)
    for row in csv.DictReader(video.with_name("boxes.csv").read_text().splitlines()):
        truth[int(row["frame"])].append(row)

    def who(frame: int, boxes: list[Any]) -> dict[Any, str]:
        """The person of each box that overlaps a true one by half. A true box is used once."""
        true = np.array([[float(row[side]) for side in ("left", "top", "right", "bottom")] for row in truth[frame]])
        shared = box_iou(np.array(boxes), true.reshape(-1, 4))
        pairs = zip(*linear_sum_assignment(-shared), strict=True)
        return {boxes[ours]: truth[frame][theirs]["person"] for ours, theirs in pairs if shared[ours, theirs] >= 0.5}

    detector = tbps.load_detector(flags["detector"], precision=flags["precision"])
    with Video(video) as opened:
        segments = scan_video(opened, Detection(detector), Tracker(Detection(detector), 10**6))
        tracks = [track for segment in segments for track in segment.tracks]
    boxes = defaultdict(list)
    for one in (one for track in tracks for one in track.sightings):
        boxes[one.frame_ref and one.frame_ref.frame].append(one.box)
    people = {frame: who(frame or 0, found) for frame, found in boxes.items()}
    shown = [
        Counter(people[one.frame_ref and one.frame_ref.frame].get(one.box) for one in track.sightings)
        for track in tracks
    ]
    unmatched = sum(counts.pop(None, 0) for counts in shown)
    matched = sum(counts.total() for counts in shown)
    purities = [max(counts.values()) / counts.total() for counts in shown if counts]

    with tempfile.TemporaryDirectory() as folder:
        model = tbps.load_model(backbone=BACKBONE, precision=flags["precision"])
        index = tbps.Index.build(video, Path(folder), model, detect=True, detector=detector)
        captions = json.loads(video.with_name("captions.json").read_text())
        firsts = {person: index.search(caption, 1)[0] for person, caption in captions.items()}
    return {
        "boxes_found": matched / sum(len(truth[number]) for number in _sampled_numbers(video)),
        "boxes_without_a_true_one": unmatched / (matched + unmatched),
        "tracks": len(tracks),
        "purity": sum(max(counts.values(), default=0) for counts in shown) / matched,
        "purity_of_the_mean_track": float(np.mean(purities)),
        "purity_of_the_worst_tracks": sorted(purities)[:5],
        "captions_right": [one for one, m in firsts.items() if who(m.frame or 0, [m.box]).get(m.box) == one],
    }
