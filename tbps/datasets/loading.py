"""Loaders whose workers outlive the signals that stop a run, and report a bad image as one message."""

import gc
import os
import signal
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

from tbps.datasets.images import load_image
from tbps.datasets.transforms import resize, to_pixels
from tbps.utils.errors import UnreadableImage
from tbps.utils.signals import STOP_SIGNALS

MOST_WORKERS = 16


class ImageFiles(Dataset):
    """Pixels of each file, [3, H, W] uint8."""

    def __init__(self, root: Path, paths: Sequence[str], size: Sequence[int], resample: Image.Resampling) -> None:
        self.root, self.paths, self.size, self.resample = root, paths, size, resample

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return to_pixels(resize(load_image(self.root / self.paths[index]), self.size, self.resample))


class ReadableImages(Dataset):
    """Like `ImageFiles`, but a file that cannot be read is reported in its batch and stops nothing."""

    def __init__(self, root: Path, paths: Sequence[str], size: Sequence[int], resample: Image.Resampling) -> None:
        self.files = ImageFiles(root, paths, size, resample)

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor | str]:
        try:
            return index, self.files[index]
        except UnreadableImage as error:
            return index, str(error)

    @staticmethod
    def collate(samples: list[tuple[int, torch.Tensor | str]]) -> dict[str, Any]:
        """The readable files' `numbers` and `pixels`, and the others' `errors`."""
        readable = {index: pixels for index, pixels in samples if isinstance(pixels, torch.Tensor)}
        return {
            "numbers": list(readable),
            "pixels": default_collate(list(readable.values())) if readable else None,
            "errors": [error for _, error in samples if isinstance(error, str)],
        }


def _start_worker(_: int) -> None:
    # Ctrl-C and clusters signal every process, but the run needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # collecting the parent's objects would copy their pages


def default_workers() -> int:
    """The cores that the job was given, shared by its processes on this machine, less one for each of those."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
    return max(1, min(MOST_WORKERS, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def make_loader(
    dataset: Dataset, num_workers: int, *, device: torch.device | None = None, persistent: bool = False, **options: Any
) -> DataLoader:
    """A loader that feeds `device`. A `persistent` one keeps its workers until `stop_workers` is called."""
    kind = device.type if device else "cuda" if torch.cuda.is_available() else "cpu"
    if num_workers < 0:  # on a CPU, workers would only take cores from the network
        num_workers = 0 if kind == "cpu" else default_workers()
    return DataLoader(
        dataset,
        num_workers=num_workers,
        pin_memory=kind == "cuda",
        prefetch_factor=4 if num_workers else None,
        persistent_workers=persistent and num_workers > 0,
        **options,
    )


def batches_of(loader: DataLoader) -> Generator[Any, None, None]:
    """Iterates with workers that ignore the stop signals. Close it when leaving early."""
    loader.worker_init_fn = _start_worker
    iterator: Any = iter(loader)
    try:
        yield from iterator
    except UnreadableImage as error:  # a worker wraps the message in its traceback
        raise UnreadableImage(str(error).rpartition("UnreadableImage: ")[2].strip()) from None
    finally:
        if loader.num_workers and not loader.persistent_workers:
            iterator._shutdown_workers()  # see `stop_workers`


def stop_workers(loader: DataLoader) -> None:
    """Ends a persistent loader's workers. At exit Python would send them SIGTERM, which they ignore, and wait."""
    iterator: Any = loader._iterator  # PyTorch has no public way, so a test watches these two private names
    if iterator is not None:
        iterator._shutdown_workers()
        loader._iterator = None
