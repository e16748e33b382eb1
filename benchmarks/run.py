"""Times the product's code beside plain versions, and checks that they agree. docs/speed.md has the method."""

import argparse
import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the commands do

import torch

from benchmarks import database, footage, indexing, loading, millions, scoring, serving, steps, tracking, watching
from benchmarks.common import DEVICE, in_own_process, peak_gflops
from tbps.settings.scopes import DEFAULT_DETECTOR
from tbps.utils.devices import compute_dtype

COMPARISONS = (
    steps.nafs_step,
    steps.nafs_memory,
    scoring.local_score,
    scoring.metrics,
    steps.dual_step,
    steps.irra_step,
)
FURTHER = (
    steps.micro_batch_memory,
    scoring.growth,
    indexing.search,
    indexing.update_memory,
    watching.watcher,
    database.database_search,
    loading.loading,
    loading.worker_time,
    loading.annotations,
    loading.start_up,
    millions.millions,
    millions.millions_of_images,
    serving.cold_search,
    serving.index_rate,
)
ON_A_VIDEO = (
    footage.video_command,
    footage.video_memory,
    footage.video_quality,
    tracking.video_trackers,
    tracking.video_large_frames,
)


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: rounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def main() -> None:
    known = {benchmark.__name__: benchmark for benchmark in (*COMPARISONS, *FURTHER, *ON_A_VIDEO)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)} (default: the first six)")
    parser.add_argument("--json", action="store_true", help="print one object at the end")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs of each side (default: 3)")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto")
    parser.add_argument("--compile", action="store_true", help="as in training")
    parser.add_argument("--activation_checkpointing", action="store_true", help="as in training")
    parser.add_argument("--video", type=Path, help="a video of people, for the benchmarks that begin with video_")
    parser.add_argument("--detector", default=DEFAULT_DETECTOR, help="for all of those but video_memory")
    parser.add_argument("--features", type=Path, help="real embeddings, for database_search: see database.py")
    parser.add_argument("--small_model", type=Path, help="an ONNX export of a small model, for video_command")
    options = parser.parse_args()
    if set(options.names) - set(known) or options.repeats < 1:
        parser.error(f"give --repeats of 1 or more, and names from: {', '.join(known)}")

    if not options.video and any(known[name] in ON_A_VIDEO for name in options.names):
        parser.error("give a video of people with --video")
    if not options.features and "database_search" in options.names:
        parser.error("give real embeddings with --features")

    flags = {name: getattr(options, name) for name in ("precision", "compile", "activation_checkpointing")}
    dtype = compute_dtype(options.precision, DEVICE)
    peaks = {"plain": peak_gflops(torch.float32), "tuned": peak_gflops(dtype)}
    results: dict[str, Any] = {}

    def report(name: str, result: dict[str, Any]) -> None:
        results[name] = rounded(result)
        lines = [name, *(f"    {key}: {value}" for key, value in results[name].items())]
        print("\n".join(lines), file=sys.stderr if options.json else sys.stdout, flush=True)

    machine = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{platform.machine()} CPU"
    native_bf16 = compute_dtype("auto", DEVICE) == torch.bfloat16
    about = {"device": machine, "threads": torch.get_num_threads(), "torch": torch.__version__, "has_bf16": native_bf16}
    report("setup", about | {"tuned_configuration": flags, "tuned_dtype": str(dtype), "peak_gflops": peaks})
    paths = {name: str(path.resolve()) for name, path in vars(options).items() if isinstance(path, Path)}
    for name in options.names or [benchmark.__name__ for benchmark in COMPARISONS]:
        takes_files = known[name] in (*ON_A_VIDEO, database.database_search)
        more = paths | {"detector": options.detector} if takes_files else {}
        result = in_own_process(known[name], flags | more, options.repeats)  # so none inherits the memory of another
        if "tflop" in result:
            result["share_of_peak"] = {side: 1e3 * result["tflop"][side] / result[side] / peaks[side] for side in peaks}
        report(name, result)
    if options.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
