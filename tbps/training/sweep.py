"""`tbps.sweep`: trains and tests each variant with each seed."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from filelock import BaseFileLock, FileLock, Timeout

from tbps.datasets.sources import plugin_readers
from tbps.evaluation.compare import Comparison, compare
from tbps.settings import validate
from tbps.settings.keywords import TrainKeywords
from tbps.settings.plugins import load_plugins
from tbps.settings.registry import ENTRIES
from tbps.training.sweep_plan import ERROR, SweepRun, plan_sweep
from tbps.utils.directory import PathLike, makedir, read_text
from tbps.utils.errors import Interrupted, UserError
from tbps.utils.logs import start_logging
from tbps.utils.process import collect_garbage_rarely, deferred_signals

log = logging.getLogger(__name__)


@dataclass
class SweepOutcome:
    """What became of a sweep's runs, which are named like `no_mlm/seed_0`."""

    folder: Path
    finished: list[str] = field(default_factory=list)  # by this call, or earlier
    failed: dict[str, str] = field(default_factory=dict)  # each with the cause
    elsewhere: list[str] = field(default_factory=list)  # another process is still at work on these

    def compare(
        self, *, baseline: str | None = None, split: str | None = None, plot: PathLike | None = None
    ) -> Comparison:
        """Makes the sweep's table, as `tbps.compare` gives it."""
        return compare(self.folder, baseline=baseline, split=split, plot=plot)


def sweep(
    file: PathLike, out: PathLike, *, in_process: bool = False, **settings: Unpack[TrainKeywords]
) -> SweepOutcome:
    """Trains and tests every run that the TOML `file` describes, as `tbps sweep` does. Settings are keywords.

    Each run has a process of its own, so that a crash ends only that one, and each GPU takes one run at a time. With
    `in_process`, or if a plug-in is defined in the calling script, they run one after another in this process.
    """
    runs = plan_sweep(Path(file), Path(out), dict(settings))
    outcome = SweepOutcome(Path(out))
    if in_process or "__main__" in _plugin_modules():
        for run, claim in _claimed(runs, outcome):
            _run_here(run, claim, outcome)
    else:
        _run_in_processes(runs, outcome)
    outcome.finished = [run.name for run in runs if run.is_finished()]
    outcome.elsewhere = [name for name in outcome.elsewhere if name not in outcome.finished]
    return outcome


def _plugin_modules() -> list[str]:
    registered = [entry.value for entry in ENTRIES.values() if entry.from_plugin]
    return sorted({value.__module__ for value in (*registered, *plugin_readers())})


def _claimed(runs: list[SweepRun], outcome: SweepOutcome) -> Iterator[tuple[SweepRun, BaseFileLock]]:
    """Yields each unfinished run that no other process has taken, with its lock. A lock ends with its process."""
    taken: list[SweepRun] = []
    for attempt in (runs, taken):  # a second look, in case the process that had a run has died since
        outcome.elsewhere = []
        for run in list(attempt):
            if run.is_finished():
                continue
            makedir(run.folder)
            claim = FileLock(run.folder / ".claim", timeout=0)
            try:
                claim.acquire()
            except Timeout:
                taken.append(run)
                outcome.elsewhere.append(run.name)
                continue
            if run.is_finished() or (attempt is taken and (run.folder / ERROR).exists()):
                claim.release()
                if not run.is_finished():
                    _fail(run, outcome, "")
            else:
                log.info("Sweep: %s", run.name)
                yield run, claim


def _fail(run: SweepRun, outcome: SweepOutcome, otherwise: str) -> None:
    error = run.folder / ERROR
    outcome.failed[run.name] = read_text(error).strip().splitlines()[-1] if error.is_file() else otherwise
    log.warning("%s failed: %s", run.name, outcome.failed[run.name])


def _run_here(run: SweepRun, claim: BaseFileLock, outcome: SweepOutcome) -> None:
    try:
        run.run()
    except Interrupted:
        raise
    except Exception as error:  # a plug-in can raise anything, and the other runs go on
        _fail(run, outcome, str(error))
    finally:
        claim.release()


def _slots(runs: list[SweepRun]) -> list[dict[str, object]]:
    """Gives one slot for each run that can train at the same time: the settings that give that run its GPU."""
    waiting = [run for run in runs if not run.is_finished()]
    wishes = {json.dumps([run.flags.get("device", "auto"), run.flags.get("gpus", [])]) for run in waiting}
    if len(wishes) != 1 or waiting[0].flags.get("device", "auto") not in ("auto", "cuda"):
        return [{}]

    import torch

    from tbps.utils.devices import gpu_indices

    gpus = gpu_indices(validate({"gpus": waiting[0].flags.get("gpus", [])}).gpus) if torch.cuda.is_available() else []
    return [{"device": f"cuda:{gpu}", "gpus": []} for gpu in gpus] if len(gpus) > 1 else [{}]


def _start(run: SweepRun, more: dict[str, object], at_once: int) -> subprocess.Popen[str]:
    """Starts a process that runs `work`, and sends it its job."""
    shown = at_once == 1 and log.isEnabledFor(logging.INFO)  # each run's train.log has it in any case
    package_folder = str(
        Path(__file__).parents[__name__.count(".")]
    )  # it comes before any namesake in the user's folder
    code = f"import sys; sys.path.insert(0, {package_folder!r}); from {__name__} import work; sys.exit(work())"
    environment = os.environ | {"LOCAL_WORLD_SIZE": str(at_once)}  # the loaders then share the cores
    (run.folder / ERROR).unlink(missing_ok=True)
    output = None if shown else subprocess.DEVNULL
    process = subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, text=True
    )
    job = {"run": vars(run), "more": more, "modules": _plugin_modules(), "path": sys.path}
    print(json.dumps(job, default=str), file=process.stdin, flush=True)
    return process


def _run_in_processes(runs: list[SweepRun], outcome: SweepOutcome) -> None:
    slots = _slots(runs)
    waiting = _claimed(runs, outcome)
    running: dict[int, tuple[SweepRun, BaseFileLock, subprocess.Popen[str]]] = {}
    with deferred_signals() as signals, ExitStack() as held:
        stopping = False
        while True:
            for slot, more in enumerate(slots):
                if slot not in running and not signals and (found := next(waiting, None)):
                    run, claim = found
                    held.callback(claim.release)
                    running[slot] = run, claim, held.enter_context(_start(run, more, len(slots)))
            if signals and not stopping:
                stopping = True
                for _, _, process in running.values():
                    process.send_signal(signals[0])
            if not running:
                break
            time.sleep(0.1)
            for slot, (run, claim, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    process.communicate()
                    claim.release()
                    if process.returncode and not signals:
                        _fail(run, outcome, f"its process ended with status {process.returncode}")
    if signals:
        raise Interrupted("The sweep is stopped. The same command goes on from where each run was saved.", signals[0])


def _exit_with_the_sweep() -> None:
    """Ends this process when its pipe closes, as when the sweep is killed. The last checkpoint stays whole."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(137)


def work() -> int:
    """Runs the job that the sweep sends to standard input, in a process of its own, and returns the exit status."""
    collect_garbage_rarely()
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_the_sweep, daemon=True).start()
    sys.path.extend(folder for folder in job["path"] if folder not in sys.path)
    start_logging()
    try:
        load_plugins(job["modules"])
        SweepRun(**job["run"] | {"folder": Path(job["run"]["folder"])}).run(**job["more"])
    except Interrupted as stop:
        return stop.exit_status
    except KeyboardInterrupt:
        return 130
    except UserError:
        return 2
    return 0
