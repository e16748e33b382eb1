"""Plain functions that many tests share."""

import gc
import json
import logging
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from tqdm.std import TqdmDefaultWriteLock, tqdm

from tbps.cli import main
from tbps.datasets import scan

ROOT = Path(__file__).parents[1]
TORCHRUN = ("-m", "torch.distributed.run", "--rdzv_backend", "c10d", "--rdzv_endpoint", "127.0.0.1:0")
TORCHRUN += ("--local_addr", "127.0.0.1", "--nproc_per_node")


def reference(name):
    return json.loads((ROOT / f"tests/reference/{name}.json").read_text())


def command(*arguments):
    return [sys.executable, *map(str, arguments)]


def run_python(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=400, **{"cwd": ROOT} | options)


def make_forking_safe():
    """Leaves a forked process nothing to wait for, and nothing that it could take along when it is killed."""
    TqdmDefaultWriteLock.mp_lock = None  # parent and child would share it, and a killed child never lets go
    tqdm.monitor_interval = 0  # that thread could hold tqdm's other lock at the moment of a fork
    os.register_at_fork(after_in_child=gc.freeze)  # the parent's garbage may own threads, which the child lacks


def forked(*arguments):
    """Starts a command in a process group of its own. Unlike a new Python, it need not import PyTorch again."""

    def run():
        os.setsid()
        has_its_group.set()
        sys.exit(main(list(map(str, arguments))))

    context = multiprocessing.get_context("fork")
    has_its_group = context.Event()
    process = context.Process(target=run)
    process.start()
    assert has_its_group.wait(60)
    return process


def run_forked(script, path=()):
    """Runs a script to its end in a copy of this process, which has imported PyTorch already.

    With a `path`, the copy forgets tbps and imports it anew from those folders.
    """

    def run():
        sys.stdout, sys.stderr = out, err
        logging.getLogger().handlers.clear()  # pytest's
        if path:
            sys.path[:0] = map(str, path)
            for name in [name for name in sys.modules if name.split(".")[0] == "tbps"]:
                del sys.modules[name]
        sys.path.insert(0, str(Path(script).resolve().parent))
        runpy.run_path(str(script), run_name="__main__")

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join(400)
        process.kill()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(script, process.exitcode, out.read(), err.read())


def signal_after_updates(updates, number=signal.SIGUSR1):
    """Sends this process a signal after that many more updates. The result is a context manager that disarms it."""
    done = count(1)

    def count_update(*_):
        if next(done) == updates:
            signal.raise_signal(number)

    return register_optimizer_step_post_hook(count_update)


def as_flags(values):
    """Turns a dict of settings into a command line."""
    flags = []
    for name, value in values.items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no_{name}")
        else:
            flags += [f"--{name}", str(value)]
    return flags


def load(path):
    return torch.load(path, weights_only=True)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def curves(run):
    """Reads steps.jsonl, without its timings."""
    return [json.loads(line) | {"pairs_per_second": 0} for line in (run / "steps.jsonl").read_text().splitlines()]


def assert_same_run(one, other):
    first, second = load(one / "last.pth.tar"), load(other / "last.pth.tar")
    for part in ("network", "average", "refitted"):
        torch.testing.assert_close(first[part], second[part], rtol=0, atol=0)
    assert metrics(one) == metrics(other) and curves(one) == curves(other)


def assert_same_gradients(found, expected):
    """To 1e-5 of the largest gradient: some, such as an attention key's bias, are zero but for rounding."""
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    assert largest > 0
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5 * largest)


def images_that_are_checked(monkeypatch):
    """A list that gains the name of each image that a run's check reads from now on."""
    names = []
    original = scan.has_sound_header

    def noting(path, content):
        names.append(Path(path).name)
        return original(path, content)

    monkeypatch.setattr(scan, "has_sound_header", noting)
    return names
