"""Reading annotations and images, and starting up."""

import json
import statistics
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.common import captions, in_own_process, peak_gigabytes, race, seconds
from benchmarks.steps import model_folder
from tbps.config import data_config
from tbps.datasets.annotations import load_annotations
from tbps.datasets.loaders import start_worker
from tbps.datasets.pedes import CuhkPedes
from tbps.datasets.scan import scan_images
from tbps.datasets.transforms import IMAGENET
from tbps.models.model import Model
from tbps.settings import RECIPES, resolve


def _write_data_set(folder: Path, records: int, files: int) -> None:
    """CUHK-PEDES's layout, with its `processed_tokens`. The first `files` images exist, as links to one JPEG."""
    (folder / "imgs").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(60, 22, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((90, 240)).save(folder / "photo.jpg")
    for number in range(files):
        (folder / f"imgs/{number}.jpg").symlink_to(folder / "photo.jpg")
    texts = captions(1000)
    with (folder / "reid_raw.json").open("w") as file:
        for number in range(records):
            pair = [texts[(2 * number + i) % 1000] for i in range(2)]
            record = {"split": "train", "id": number // 3, "file_path": f"{number}.jpg", "captions": pair}
            file.write(",["[not number] + json.dumps(record | {"processed_tokens": [text.split() for text in pair]}))
        file.write("]")


def loading(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """One worker's samples at 384x128, with flip, crop and erase. Only the tuned side also tokenises and seeds."""
    count, size = 1000, (384, 128)
    pipeline = transforms.Compose(
        [
            transforms.Resize(size),
            transforms.RandomHorizontalFlip(),
            transforms.RandomCrop(size, padding=10),
            transforms.ToTensor(),
            transforms.Normalize(*IMAGENET),
            transforms.RandomErasing(scale=(0.02, 0.4)),
        ]
    )
    with tempfile.TemporaryDirectory() as folder:
        _write_data_set(Path(folder), count // 2, count // 2)
        settings = resolve({"recipe": "demo", "image_dir": folder, "image_size": size, "augment": "flip,crop,erase"})
        dataset = CuhkPedes(folder, None, "train", 100, views=Model(settings).inputs)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker

        def plain() -> None:
            for number in range(count):
                pipeline(Image.open(f"{folder}/imgs/{number // 2}.jpg").convert("RGB"))

        def tuned() -> None:
            for number in range(count):
                dataset[number, number]

        race(plain, tuned, 1)
        result = race(plain, tuned, repeats)
        torch.set_num_threads(threads)
    return result | {"images_a_second": {side: count / result[side] for side in ("plain", "tuned")}}


def worker_time(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """Milliseconds that one worker needs for a training pair of each recipe, and that over `irra`'s."""
    count, datasets = 200, {}
    torch.set_num_threads(1)  # as in a worker
    with tempfile.TemporaryDirectory() as folder:
        _write_data_set(Path(folder), count // 2, count // 2)
        for recipe in RECIPES:
            networks = model_folder(f"{folder}/{recipe}", bool(resolve({"recipe": recipe}).backbone), tiny=True)
            model = Model(resolve({"recipe": recipe, "image_dir": folder, "num_classes": 1} | networks))
            datasets[recipe] = CuhkPedes(folder, None, "train", 100, views=model.inputs)

        def milliseconds(recipe: str) -> float:
            return 1000 * seconds(lambda: [datasets[recipe][pair, pair] for pair in range(count)]) / count

        _warm_up, *rounds = ({recipe: milliseconds(recipe) for recipe in RECIPES} for _ in range(1 + repeats))
    medians = {recipe: statistics.median(times[recipe] for times in rounds) for recipe in RECIPES}
    ratios = {recipe: time / medians["irra"] for recipe, time in medians.items()}
    return {"milliseconds": medians, "over_irra": ratios, "worst_ratio": max(ratios.values())}


def _private_megabytes(batch: Any) -> float:
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private")) / 1000


def annotation_cost(folder: str) -> dict[str, Any]:
    found = []
    taken = seconds(lambda: found.append(load_annotations(folder)))
    result: dict[str, Any] = {"seconds": taken, "peak_gb": peak_gigabytes()}
    paths = [f"{number}.jpg" for number in range(40_000)]
    result["seconds_to_check_40000_images"] = seconds(lambda: scan_images(found[0].image_root, paths))
    if sys.platform == "linux":
        loader = data_config(
            folder, None, 1000, "train", 100, id, num_workers=1, annotations=found[0], image_size=(1, 1)
        )
        loader.dataset.load = lambda index: loader.dataset.paths[index] and Image.new("1", (1, 1))  # type: ignore
        loader.collate_fn = _private_megabytes
        loader.worker_init_fn = start_worker
        first, *_, last = islice(loader, 5, None)
        result["worker_private_mb"] = {"epoch_start": first, "epoch_end": last}
    return result


def annotations(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    """400,000 records. The peak includes PyTorch's own. The worker reads every pair, but decodes no image."""
    with tempfile.TemporaryDirectory() as folder:
        _write_data_set(Path(folder), 400_000, 40_000)
        return in_own_process(annotation_cost, folder)


def start_up(flags: dict[str, Any], repeats: int) -> dict[str, Any]:
    def median(*arguments: str) -> float:
        command = [sys.executable, "-m", "tbps", "train", *arguments]
        return statistics.median(seconds(lambda: subprocess.run(command, capture_output=True)) for _ in range(repeats))

    return {"help_seconds": median("--help"), "flag_error_seconds": median("--epoches_decay", "40_20")}
