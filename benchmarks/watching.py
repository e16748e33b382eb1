"""A watcher over three days of four cameras, beside that of an earlier release. No video is decoded."""

import json
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import ROOT, run_python, unpack_release
from tbps.footage.detection import DetectionRecord
from tbps.footage.files import FoundFile
from tbps.footage.tracks import FrameRef, Sighting, Track
from tbps.inference.encoder import ModelRecord
from tbps.search.records import File, IndexInfo
from tbps.search.stores.folder import FolderStore

RELEASE = "dd64ac5"
FILES = 100_000
WIDTH = 256
BOX = (100, 100, 140, 200)
WALK = tuple(Sighting(BOX, FrameRef(75 * n, 3 * n), trajectory=((3 * n, *BOX),) * 6) for n in range(3))

# Runs `tbps index --watch`. In place of each pause, it notes the processor time and the bytes written so far.
WATCH = """
import json, os, sys, time
import tbps.cli

assert tbps.__file__.startswith(os.getcwd())
clips, index, segment, idle_polls = sys.argv[1:]
marks = []

def pause(_):
    marks.append((time.process_time(), int(open("/proc/self/io").read().split("wchar:")[1].split()[0])))
    if len(marks) == int(idle_polls) + 1:
        os.unlink(segment)
    if len(marks) == int(idle_polls) + 2:
        raise KeyboardInterrupt

time.sleep = pause
assert tbps.cli.main(["index", clips, "--out", index, "--watch"]) == 130
print(json.dumps(marks))
"""


def _name(number: int) -> str:
    return f"camera_{number % 4}/{1_700_000_000 + 10 * (number // 4)}.ts"


def _vector(number: int) -> np.ndarray:
    return np.random.default_rng(number).random(WIDTH, np.float32)


def _make_index(clips: Path, folder: Path) -> None:
    """Writes empty segments, and an index in which one person walks through each."""
    model = ModelRecord({"backbone": "never/loaded"}, "weights", "tokens", {"embedding": [WIDTH]}, {})
    detection = DetectionRecord(detector="never/loaded", detection_threshold=0.5, fps=2.0)
    store = FolderStore.create(folder, IndexInfo(str(clips), model, detection))
    for camera in range(4):
        (clips / f"camera_{camera}").mkdir(parents=True)
    with store.changing():
        for numbers in np.array_split(np.arange(FILES), 10):
            files = {}
            for number in numbers.tolist():
                (path := clips / _name(number)).touch()
                found = FoundFile.of(_name(number).encode(), path.stat())
                files[File(*found, 1 + number, float(path.stem), "name", 10.0)] = [Track(WALK, 0, 9)]
            store.add(files, {"embedding": np.repeat(list(map(_vector, numbers)), len(WALK), axis=0)})


def watcher(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The processor's seconds for a poll that finds nothing, and for one that finds a segment deleted. Linux only."""
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        clips, index = (Path(scratch, name).resolve() for name in ("clips", "index"))
        _make_index(clips, index)
        sides = {"release": unpack_release(RELEASE, Path(scratch, "release")), "now": ROOT}
        for number, (side, code) in enumerate(sides.items()):
            own = shutil.copytree(index, Path(scratch, f"index of {side}"))
            output, _, peak = run_python(code, "-c", WATCH, clips, own, clips / _name(number), repeats)
            *idle, (seconds, written) = np.diff(json.loads(output.splitlines()[-1]), axis=0).tolist()
            if any(_vector(number).tobytes() in path.read_bytes() for path in own.iterdir()):
                raise SystemExit(f"The deleted segment's vector is still in the index of {side}.")
            found[side] = {
                "idle_seconds": statistics.median(seconds for seconds, _ in idle),
                "deletion_seconds": seconds,
                "deletion_mb": written / 1e6,
                "peak_gb": peak,
            }
    return found | {"idle_ratio": found["release"]["idle_seconds"] / found["now"]["idle_seconds"]}
