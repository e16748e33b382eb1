"""A first answer, and indexing, with SigLIP 2 base. Unlike the others, these download their model."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, run_python, unpack_release
from tbps.datasets.sample import write_sample

RELEASE = "09b2e41"
QUERY = "a woman in a red coat with a black bag"
CROPS = 96

# Prints the crops a second of a warm model, from the files to the finished index.
INDEX_RATE = """
import json, pathlib, sys, tempfile, time, tbps
model = tbps.load_model(sys.argv[1], **json.loads(sys.argv[3]))
model.encode_images(sorted(pathlib.Path(sys.argv[2]).rglob("*.png"))[:8])
model.fingerprint = model.save = lambda *_: "not timed"
with tempfile.TemporaryDirectory() as folder:
    started = time.perf_counter()
    print(len(tbps.Index.build(sys.argv[2], folder, model)) / (time.perf_counter() - started))
"""


def _prepared() -> Path:
    """Makes the release's code, a checkpoint of `best` that it wrote, and its exports, and keeps them."""
    folder = Path(tempfile.gettempdir(), f"tbps-benchmark-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if not (folder / "release").exists():
        unpack_release(RELEASE, folder / "release")
        write_sample(folder / "few", 3)
        write_sample(folder / "many", CROPS // 2)
    if not (folder / "run/report.html").exists():
        short = "train --recipe best --batch_size 4 --sampler random --num_epoches 1 --no_flip_test --resume"
        places = ("--image_dir", folder / "few", "--checkpoint_dir", folder / "run")
        run_python(folder / "release", "-m", "tbps", *short.split(), *places)
    for name, more in (("onnx", []), ("int8", ["--int8"])):
        if not (folder / name).exists():
            run_python(ROOT, "-m", "tbps", "export", folder / "run", "--format", "onnx", *more, "--out", folder / name)
    return folder


def cold_search(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Times `tbps search` up to its answer, with the files in the system's cache. Each side has its own index."""
    folder = _prepared()
    sides = {"release": (folder / "release", "run"), "checkpoint": (ROOT, "run"), "onnx": (ROOT, "onnx")}
    with tempfile.TemporaryDirectory() as indexes:
        for name, (code, model) in sides.items():
            place = ("--model_path", folder / model, "--out", Path(indexes, name))
            run_python(code, "-m", "tbps", "index", folder / "few/imgs", *place, "--precision", "fp32")

        def search(name: str) -> tuple[str, float, float]:
            return run_python(sides[name][0], "-m", "tbps", "search", Path(indexes, name), QUERY, "--json")

        first, *rounds = ({name: search(name) for name in sides} for _ in range(1 + repeats))
    scores = {name: [match["score"] for match in json.loads(found[0])] for name, found in first.items()}
    if max(abs(a - b) for found in scores.values() for a, b in zip(found, scores["release"], strict=True)) > 1e-4:
        raise SystemExit(f"The answers differ: {scores}")
    seconds = {name: statistics.median(found[name][1] for found in rounds) for name in sides}
    return {
        "seconds": seconds,
        "ratio": {name: seconds["release"] / seconds[name] for name in ("checkpoint", "onnx")},
        "peak_gb": {name: max(found[name][2] for found in rounds) for name in sides},
    }


def index_rate(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Measures crops a second at 256x128, without mirror averaging."""
    folder = _prepared()
    fp32 = {"precision": "fp32"}
    sides = {"release_fp32": (folder / "release", "run", fp32), "onnx": (ROOT, "onnx", {}), "int8": (ROOT, "int8", {})}

    def rate(code: Path, model: str, settings: dict[str, str]) -> float:
        return float(run_python(code, "-c", INDEX_RATE, folder / model, folder / "many/imgs", json.dumps(settings))[0])

    rounds = [{name: rate(*side) for name, side in sides.items()} for _ in range(repeats)]
    rates = {name: statistics.median(found[name] for found in rounds) for name in sides}
    return {"crops_a_second": rates, "ratio": rates["int8"] / rates["release_fp32"], "processor": _processor()}


def _processor() -> str:
    """Names the processor, and those of its instructions that int8 depends on."""
    if not (info := Path("/proc/cpuinfo")).exists():
        return sys.platform
    facts = {
        name.strip(): value.strip()
        for name, _, value in (line.partition(":") for line in info.read_text().splitlines())
    }
    features = facts.get("flags", facts.get("Features", "")).split()
    return " ".join(
        [
            facts.get("model name", ""),
            *(name for name in features if "vnni" in name or name in ("avx2", "amx_int8", "i8mm")),
        ]
    )
