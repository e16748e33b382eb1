"""Loaders whose workers outlive the signals that stop a run, and report a bad image as one message."""

import gc
import os
import signal
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from tbps.datasets.images import load_image
from tbps.datasets.transforms import resize, to_pixels
from tbps.errors import UnreadableImage
from tbps.utils.signals import STOP_SIGNALS


class ImageFiles(Dataset):
    """Pixels of each file, [3, H, W] uint8."""

    def __init__(self, root: Path, paths: Sequence[str], size: Sequence[int], resample: Image.Resampling) -> None:
        self.root, self.paths, self.size, self.resample = root, paths, size, resample

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return to_pixels(resize(load_image(self.root / self.paths[index]), self.size, self.resample))


def _start_worker(_: int) -> None:
    # Ctrl-C and clusters signal every process, but the run needs its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # collecting the parent's objects would copy their pages


def make_loader(dataset: Dataset, num_workers: int, **options: Any) -> DataLoader:
    cuda = torch.cuda.is_available()
    if num_workers < 0:  # without a GPU, workers would only take cores from the network
        num_workers = min(8, os.cpu_count() or 1) if cuda else 0
    return DataLoader(
        dataset,
        num_workers=num_workers,
        pin_memory=cuda,
        prefetch_factor=4 if num_workers else None,
        **options,
    )


def batches_of(loader: DataLoader) -> Generator[Any, None, None]:
    """Iterates with workers that ignore the stop signals. Close it when leaving early."""
    loader.worker_init_fn = _start_worker
    iterator: Iterable[Any] = iter(loader)
    try:
        yield from iterator
    except UnreadableImage as error:  # a worker wraps the message in its traceback
        raise UnreadableImage(str(error).rpartition("UnreadableImage: ")[2].strip()) from None
    finally:
        # At exit Python would send the workers SIGTERM, and then wait for ever.
        getattr(iterator, "_shutdown_workers", lambda: None)()
