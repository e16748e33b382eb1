"""Starting and resuming a run on five million records."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.common import ROOT, captions, run_python
from benchmarks.steps import model_folder
from tbps.datasets.sample import write_sample

RECORDS, FOLDER_SIZE = 5_000_000, 5_000
# Trains until the first step is done, prints how long that took, and then saves the run as Ctrl-C would.
FIRST_STEP = """
import time
started = time.perf_counter()
import signal, sys, tbps

def stop(line):
    print("step", line["step"], "after", time.perf_counter() - started)
    signal.raise_signal(signal.SIGINT)

try:
    tbps.train(on_step=stop, **{flags!r})
except tbps.Interrupted:
    pass
"""


def write_records(folder: Path, images: int) -> None:
    """A shuffled Parquet file. Its images are folders of links to the same few thousand JPEG files."""
    (folder / "imgs/0").mkdir(parents=True)
    generator, texts = np.random.default_rng(0), captions(10_000)
    for number in range(FOLDER_SIZE):
        noise = generator.integers(256, size=(16, 8, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((64, 128)).save(folder / f"imgs/0/{number}.jpg")
    for number in range(1, images // FOLDER_SIZE + 1):
        (folder / f"imgs/{number}").symlink_to("0")
    schema = pa.schema({"image": pa.string(), "caption": pa.string(), "id": pa.int64()})
    with pq.ParquetWriter(folder / "captions.parquet", schema) as writer:
        for rows in np.array_split(generator.permutation(RECORDS), 50):
            numbers = rows % images
            paths = [f"{number // FOLDER_SIZE}/{number % FOLDER_SIZE}.jpg" for number in numbers.tolist()]
            writer.write_table(pa.table([paths, [texts[row % len(texts)] for row in rows.tolist()], numbers], schema))


def _start_and_resume(images: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TBPS_CACHE"] = f"{scratch}/cache"
        write_records(Path(scratch, "set"), images)
        write_sample(Path(scratch, "people"), 20)
        flags = model_folder(f"{scratch}/backbone", True, tiny=True) | {
            "recipe": "pretrain",
            "image_dir": f"{scratch}/set",
            "validate_on": f"{scratch}/people",
            "checkpoint_dir": f"{scratch}/run",
            "resume": True,
        }
        found = {}
        for step, name in enumerate(("start", "resume"), 1):
            output, _, peak = run_python(ROOT, "-c", FIRST_STEP.format(flags=flags))
            found[name] = {"seconds": float(re.findall(rf"step {step} after (\S+)", output)[0]), "peak_gb": peak}
        return found


def millions(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Seconds to the end of the first step, with a tiny model. Each image has four captions."""
    return _start_and_resume(RECORDS // 4)


def millions_of_images(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """The same, where every record has an image of its own."""
    return _start_and_resume(RECORDS)
