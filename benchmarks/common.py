"""Timing, generated inputs, and the machine's limit."""

import ctypes
import json
import random
import resource
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from tbps.footage.tracks import Appearance, Sighting, Track

ROOT = Path(__file__).resolve().parents[1]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
A_CROP = (Track((Sighting(appearance=Appearance("5a" * 32, (64, 128))),)),)  # its tracks, as an index stores them
WORDS = (  # noqa: SIM905
    "the a man woman person is wearing wears has and with in carrying holding his her long short dark black white "
    "blue red grey green hair shirt jacket coat jeans pants shorts skirt shoes sneakers bag backpack purse striped"
).split()


def caption_lengths(count: int) -> list[int]:
    """Draws lengths in words, like CUHK-PEDES's: about 24, from 10 to 90."""
    generator = random.Random(0)
    return [min(90, max(10, round(generator.lognormvariate(3.11, 0.36)))) for _ in range(count)]


def captions(count: int) -> list[str]:
    """Draws captions, in which a comma or full stop follows every tenth word or so."""
    generator = random.Random(1)

    def word() -> str:
        return generator.choice(WORDS) + (generator.choice(",.") if generator.random() < 0.1 else "")

    return [" ".join(word() for _ in range(length)) + "." for length in caption_lengths(count)]


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


@contextmanager
def default_pages() -> Iterator[None]:
    """Turns huge pages off meanwhile. The product asks Linux for them, and the originals do not."""
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    on_request = mode.exists() and "[madvise]" in mode.read_text()
    set_thp_disable = 41
    if on_request:
        ctypes.CDLL(None).prctl(set_thp_disable, 1, 0, 0, 0)
    yield
    if on_request:
        ctypes.CDLL(None).prctl(set_thp_disable, 0, 0, 0, 0)


def race(plain: Callable[[], Any], tuned: Callable[[], Any], repeats: int) -> dict[str, Any]:
    """Times alternating runs, and gives their medians and spreads. The caller has warmed both up."""
    plain = default_pages()(plain)
    plain_times, tuned_times = zip(*((seconds(plain), seconds(tuned)) for _ in range(repeats)), strict=True)
    result = compared(statistics.median(plain_times), statistics.median(tuned_times), "s")
    spreads = {"plain": [min(plain_times), max(plain_times)], "tuned": [min(tuned_times), max(tuned_times)]}
    return result | {"spread": spreads}


def compared(plain: float, tuned: float, unit: str) -> dict[str, Any]:
    return {"plain": plain, "tuned": tuned, "ratio": plain / tuned, "unit": unit}


def agreement(plain: Any, tuned: Any, tolerance: float) -> float:
    """Returns the largest difference, relative where the values exceed 1. More than `tolerance` is a failure."""
    plain = torch.as_tensor(plain).cpu()
    tuned = torch.as_tensor(tuned).cpu()
    difference = ((plain - tuned).abs() / plain.abs().clamp_min(1)).max().item()
    if not difference <= tolerance:
        raise SystemExit(f"The plain and tuned versions differ by {difference:.2g}, more than {tolerance:g}.")
    return difference


def peak_gflops(dtype: torch.dtype) -> float:
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=DEVICE).to(dtype)
    return 2 * side**3 / min(seconds(lambda: matrix @ matrix) for _ in range(6)) / 1e9


def peak_gigabytes(*, on_device: bool = False) -> float:
    if on_device and DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    if (status := Path("/proc/self/status")).exists():  # unlike ru_maxrss, this forgets the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9  # macOS counts bytes


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    module = function.__module__
    name = function.__name__
    code = f"import json, {module}; print(json.dumps({module}.{name}(*{arguments!r})))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        cause = "was killed, probably for lack of memory" if done.returncode == -9 else "failed"
        raise SystemExit(f"{name} {cause}.")
    return json.loads(done.stdout.splitlines()[-1])


def unpack_release(commit: str, folder: Path) -> Path:
    """Writes the code of an earlier release into the folder."""
    with tarfile.open(fileobj=BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as archive:
        archive.extractall(folder, filter="data")
    return folder


# Linux hands a parent's peak memory on to its child, so a small process stands between them.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_python(code: Path, *arguments: Any) -> tuple[str, float, float]:
    """Runs Python on the tbps that is in `code`. Gives its output, its seconds, and its peak memory in GB."""
    line = [sys.executable, "-c", MEASURE, *map(str, arguments)]
    if (done := subprocess.run(line, cwd=code, stdout=subprocess.PIPE, text=True)).returncode:
        raise SystemExit(f"{arguments[:3]} failed.")
    output, _, measured = done.stdout.rstrip().rpartition("\n")
    taken, peak = map(float, measured.split())
    return output, taken, peak * (1 if sys.platform == "darwin" else 1024) / 1e9
