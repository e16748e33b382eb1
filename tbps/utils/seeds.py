"""Every random draw follows from the run's seed and a place in the run, so no generator's state has to be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive(*place: int | str) -> int:
    """Derives the seed for one place in a run, such as `derive(seed, "step", 12)`."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest())


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds PyTorch's CPU generator and Python's, and puts them back afterwards."""
    state = random.getstate()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            random.setstate(state)
