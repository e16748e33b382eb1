"""A first answer, and indexing, with SigLIP 2 base. Unlike the others, these download their model."""

import json
import os
import resource
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import DEVICE, ROOT, agreement, run_python, unpack_release
from tbps.datasets.sample import write_sample
from tbps.settings.scopes import DEFAULT_BACKBONE
from tbps.utils.devices import compute_dtype

RELEASE = "09b2e41"
LAST_RELEASE = "dd64ac5"
QUERY = "a woman in a red coat with a black bag"
CROPS = 96

# Saves a checkpoint without training, which the time of a search does not depend on.
UNTRAINED_BEST = """
import sys, torch
from tbps.models.model import Model
from tbps.settings import overlay, read_recipe, validate
model = Model(validate(overlay(read_recipe("best"), {"num_classes": 3})))
model.hubness.captions.normal_(std=0.03)
content = {"network": model.state_dict(), "settings": model.settings.stored(), "parts": model.parts}
torch.save(content | {"format_version": 4, "data": {}, "best": None}, sys.argv[1])
"""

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


def _indexes(folder: Path) -> dict[str, Path]:
    """Lets the last release index a few crops with the default model and with a checkpoint of `best`, once."""
    models = {"default": ("--backbone", DEFAULT_BACKBONE), "best": ("--model_path", folder / "best.pth.tar")}
    if not (folder / "release").exists():
        unpack_release(LAST_RELEASE, folder / "release")
        write_sample(folder / "few", 3)
        run_python(folder / "release", "-c", UNTRAINED_BEST, folder / "best.pth.tar")
        for name, model in models.items():
            run_python(folder / "release", "-m", "tbps", "index", folder / "few/imgs", *model, "--out", folder / name)
    return {name: folder / name for name in models}


def _search(code: Path, index: Path) -> dict[str, Any]:
    """Runs `tbps search`. Gives each picture's score, the seconds by the clock and on a processor, and the memory."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    output, seconds, peak = run_python(code, "-m", "tbps", "search", index, QUERY, "--json")
    cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    scores = [match["score"] for match in sorted(json.loads(output), key=lambda match: match["path"])]
    return {"scores": scores, "seconds": seconds, "cpu_seconds": cpu_seconds, "peak_gb": peak}


def cold_search(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Times `tbps search` in a new process, beside the last release, with the files in the system's cache.

    `first` is the search that fills tbps's own cache, if that is empty. Where the release computes in bf16, the scores
    differ by its rounding.
    """
    folder = Path(tempfile.gettempdir(), f"tbps-cold-search-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    tolerance = 1e-5 if compute_dtype("auto", DEVICE) == torch.float32 else 2e-3
    results: dict[str, dict[str, Any]] = {}
    for name, index in _indexes(folder).items():
        first = _search(ROOT, index)
        old, new = zip(
            *((_search(folder / "release", index), _search(ROOT, index)) for _ in range(repeats)), strict=True
        )
        results[name] = {"score_difference": agreement(old[0]["scores"], new[0]["scores"], tolerance)}
        for measure in ("seconds", "cpu_seconds", "peak_gb"):
            release, now = (statistics.median(run[measure] for run in side) for side in (old, new))
            found = {"release": release, "tbps": now, "ratio": release / now, "first": first[measure]}
            results[name] |= {measure: found}
    return results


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
