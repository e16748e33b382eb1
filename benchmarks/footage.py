"""Indexing a real video, given by --video, with untuned SigLIP 2. These download their models."""

import compileall
import csv
import json
import os
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment

import tbps
from benchmarks.common import ROOT, run_python, unpack_release
from tbps.footage.detection import box_iou
from tbps.footage.scanning import sample_frames
from tbps.footage.video import Video
from tbps.settings.scopes import DEFAULT_DETECTOR, DEFAULT_FPS

BACKBONE = "google/siglip2-base-patch16-224"
RELEASE = "dd64ac5"


def video_command(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The whole of `tbps index` beside the last release, start-up included, with --detector and the default one.

    Both sides start with their bytecode compiled, and with the libraries and the weights in the system's file cache.
    tbps's own cache is empty for the run `tbps, first`, and has the model's description after it. The release keeps
    nothing of the kind. What each side found is counted in its last index.

    The side `tbps` names no model, and so gets SigLIP 2 at 224x160. The release has no default model. It is given
    SigLIP 2 by name, which means 224x224, and so is the side `named`.
    """
    video = Path(flags["video"])
    detectors = [str(file.resolve()) if (file := Path(flags["detector"])).exists() else flags["detector"]]
    detectors += [DEFAULT_DETECTOR] if flags["detector"] != DEFAULT_DETECTOR else []
    default = ("--precision", flags["precision"])
    named = ("--backbone", BACKBONE, *default)
    with tempfile.TemporaryDirectory() as folder:
        release = unpack_release(RELEASE, Path(folder, "code"))
        reader = release / "tbps/footage/video.py"  # it gives PyAV an argument that version 19 no longer takes
        reader.write_text(reader.read_text().replace(', metadata_errors="replace"', ""))
        for code in (release, ROOT):
            compileall.compile_dir(code / "tbps", quiet=1)
        tbps.load_model(backbone=BACKBONE).embed_images([Image.new("RGB", (1, 1))])  # so that no side downloads
        for detector in detectors:
            tbps.load_detector(detector)
        os.environ["TBPS_CACHE"] = str(Path(folder, "cache"))
        sides = {"release": (release, named), "tbps": (ROOT, default), "named": (ROOT, named)}
        if "small_model" in flags:
            sides["small"] = ROOT, ("--model_path", flags["small_model"])

        results: dict[str, dict[str, Any]] = {}
        for number, detector in enumerate(detectors):
            runs = defaultdict[str, list[tuple[float, float]]](list)
            indexes = {}
            first = [] if number else [("tbps, first", sides["tbps"]), ("named, first", sides["named"])]
            for run, (name, (code, options)) in enumerate([*first, *repeats * [*sides.items()]]):
                indexes[name] = Path(folder, f"index {number} {run}")
                command = ("-m", "tbps", "index", video, "--out", indexes[name])
                runs[name].append(run_python(code, *command, "--detect", "--detector", detector, *options)[1:])
            runs["nothing new"].append(run_python(ROOT, *command)[1:])
            medians = {name: np.median(own, axis=0).tolist() for name, own in runs.items()}
            for name, (seconds, peak) in medians.items():
                result = {"seconds": seconds, "peak_gb": peak, "ratio": medians["release"][0] / seconds}
                if name in sides and video.with_name("boxes.csv").exists():
                    result |= _quality(video, tbps.Index(indexes[name]))
                results[f"{Path(detector).name}, {name}"] = result
    return results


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
    """What an index of the video holds, and what a search of it finds."""
    video = Path(flags["video"])
    with tempfile.TemporaryDirectory() as folder:
        options = {"detector": flags["detector"], "precision": flags["precision"]}
        return _quality(video, tbps.Index.build(video, folder, detect=True, **options))


def _quality(video: Path, index: "tbps.Index") -> dict[str, Any]:
    """Against boxes.csv (frame, track, person, left, top, right, bottom) and captions.json, beside the video."""
    truth = defaultdict[int, list[dict[str, str]]](list)
    for row in csv.DictReader(video.with_name("boxes.csv").read_text().splitlines()):
        truth[int(row["frame"])].append(row)

    def who(frame: int, boxes: list[Any]) -> dict[int, str]:
        """The person of each box that overlaps a true one by half, by the box's place. A true box is used once."""
        true = np.array([[float(row[side]) for side in ("left", "top", "right", "bottom")] for row in truth[frame]])
        shared = box_iou(np.array(boxes), true.reshape(-1, 4))
        pairs = zip(*linear_sum_assignment(-shared), strict=True)
        return {ours: truth[frame][theirs]["person"] for ours, theirs in pairs if shared[ours, theirs] >= 0.5}

    with Video(video) as opened:
        frame_at = {round(ref.time, 2): ref.frame for _, ref in sample_frames(opened, DEFAULT_FPS)}
    found = defaultdict(list)  # in each frame, the tracks with their boxes
    for match in index.store.sightings_in([os.fsencode(video.name)]):
        for time, *box in match.sighting.trajectory:
            found[frame_at[time]].append((match.track, box))
    shown = defaultdict[int | None, Counter[str | None]](Counter)  # how often each track shows each person
    for frame, tracked in found.items():
        people = who(frame, [box for _, box in tracked])
        for place, (track, _) in enumerate(tracked):
            shown[track][people.get(place)] += 1
    unmatched = sum(counts.pop(None, 0) for counts in shown.values())
    matched = sum(counts.total() for counts in shown.values())
    purities = [max(counts.values()) / counts.total() for counts in shown.values() if counts]

    captions = json.loads(video.with_name("captions.json").read_text())
    firsts = {person: index.search(caption, 1)[0] for person, caption in captions.items()}
    return {
        "boxes_found": matched / sum(len(truth[frame]) for frame in frame_at.values()),
        "boxes_without_a_true_one": unmatched / (matched + unmatched),
        "tracks": len(shown),
        "purity": sum(max(counts.values(), default=0) for counts in shown.values()) / matched,
        "purity_of_the_mean_track": float(np.mean(purities)),
        "purity_of_the_worst_tracks": sorted(purities)[:5],
        "captions_right": sum(who(m.frame or 0, [m.box]).get(0) == person for person, m in firsts.items()),
    }
