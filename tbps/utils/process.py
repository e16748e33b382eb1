"""This process: the versions that it runs with, its rank, its garbage and its stop signals."""

import atexit
import gc
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]


@cache
def package_version(name: str) -> str:
    """Returns an installed package's version. tbps has none when it runs from a clone that was never installed."""
    try:
        return version(name)
    except PackageNotFoundError:
        return package_version("tbps-search") if name == "tbps" else "not installed"


def is_first_process() -> bool:
    """Whether this is the one process of a torchrun launch that logs."""
    return os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ


def collect_garbage_rarely() -> None:
    """Makes the garbage collector run less often. Call it only in a process of our own.

    Importing PyTorch makes a million lasting objects. Searching them for garbage, again and again and once more at the
    exit, would take a quarter of a short command's time.
    """
    gc.set_threshold(100_000, 50)
    atexit.register(gc.freeze)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the stop signals in a list, for the caller to act on between steps."""
    received: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    earlier = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
