"""`tbps.sweep`: trains and tests each variant with each seed."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from tbps.models.run_folder import ERROR
from tbps.settings import load_plugins, plugin_modules, validate
from tbps.training.sweep_plan import SweepRun, plan_sweep
from tbps.utils import (
    Interrupted,
    PathLike,
    UserError,
    collect_garbage_rarely,
    deferred_signals,
    log,
    makedir,
    progress,
    read_text,
    start_heartbeat,
    start_logging,
    stop_heartbeat,
    write_text,
)


@dataclass
class SweepOutcome:
    """What became of a sweep's runs, which are named like `no_mlm/seed_0`."""

    folder: Path
    finished: list[str]  # by this call, or earlier
    failed: dict[str, str]  # each with the cause
    elsewhere: list[str]  # another process is still at work on these


def sweep(file: PathLike, out: PathLike, *, in_process: bool = False, **settings: Any) -> SweepOutcome:
    """Trains and tests every run that the TOML `file` describes, as `tbps sweep` does. Settings are keywords.

    Each run has a process of its own, so that a crash ends only that one, and each GPU takes one run at a time. With
    `in_process`, or if a plug-in is defined in the calling script, they run one after another in this process.
    """
    runs = plan_sweep(Path(file), Path(out), settings)
    failed: dict[str, str] = {}
    if in_process or "__main__" in plugin_modules():
        _run_here(runs, failed)
    else:
        _run_in_processes(runs, failed)
    finished = [run.name for run in runs if run.is_finished()]
    elsewhere = [run.name for run in runs if run.name not in finished and run.name not in failed]
    return SweepOutcome(Path(out), finished, failed, elsewhere)


def _claimed(runs: list[SweepRun], failed: dict[str, str]) -> Iterator[tuple[SweepRun, BaseFileLock]]:
    """Yields each unfinished run that no other process has taken, with its lock. A lock ends with its process."""
    taken: list[SweepRun] = []
    for attempt in (runs, taken):  # a second look, in case the process that had a run has died since
        for run in [run for run in attempt if not run.is_finished()]:
            makedir(run.folder)
            claim = FileLock(run.folder / ".claim", timeout=0)
            try:
                claim.acquire()
            except Timeout:
                taken.append(run)
                continue
            if run.is_finished():
                claim.release()
            elif attempt is taken and (run.folder / ERROR).exists():
                claim.release()
                _fail(run, failed, "")
            else:
                log.info("Sweep: %s, run %d of %d", run.name, runs.index(run) + 1, len(runs))
                (run.folder / ERROR).unlink(missing_ok=True)  # of an earlier attempt
                yield run, claim


def _fail(run: SweepRun, failed: dict[str, str], otherwise: str) -> None:
    """Notes a run's failure. One that was killed has left no error of its own, and gets the `otherwise`."""
    if not (run.folder / ERROR).is_file():
        write_text(run.folder / ERROR, f"{otherwise}\n")
    error = read_text(run.folder / ERROR).strip()
    failed[run.name] = error.splitlines()[-1] if error.startswith("Traceback") else error
    log.warning("%s failed: %s", run.name, failed[run.name])


def _run_here(runs: list[SweepRun], failed: dict[str, str]) -> None:
    for run, claim in _claimed(runs, failed):
        try:
            run.run()
        except Interrupted:
            raise
        except Exception as error:  # a plug-in can raise anything, and the other runs go on
            _fail(run, failed, str(error))
        finally:
            claim.release()


def _slots(runs: list[SweepRun]) -> list[dict[str, object]]:
    """Gives one slot for each run that can train at the same time: the settings that give that run its GPU."""
    wishes = [(run.flags.get("device", "auto"), run.flags.get("gpus", [])) for run in runs if not run.is_finished()]
    if not wishes or wishes[0][0] not in ("auto", "cuda") or any(wish != wishes[0] for wish in wishes):
        return [{}]

    import torch

    from tbps.utils.devices import gpu_indices

    gpus = gpu_indices(validate({"gpus": wishes[0][1]}).gpus) if torch.cuda.is_available() else []
    return [{"device": f"cuda:{gpu}", "gpus": []} for gpu in gpus] if len(gpus) > 1 else [{}]


def _start(run: SweepRun, more: dict[str, object], at_once: int) -> subprocess.Popen[bytes]:
    """Starts a process that runs `work`, and sends it its job."""
    package_folder = Path(__file__).parents[__name__.count(".")]  # it comes before any namesake in the user's folder
    path = [str(package_folder), *map(str, sys.path)]
    code = f"import sys; sys.path[:] = {path!r}; from {__name__} import work; sys.exit(work())"
    environment = os.environ | {"LOCAL_WORLD_SIZE": str(at_once)}  # the loaders then share the cores
    # Each run's train.log has its output in any case.
    output = None if at_once == 1 and log.isEnabledFor(logging.INFO) else subprocess.DEVNULL
    process = subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment
    )
    assert process.stdin
    pickle.dump((run, more, plugin_modules()), process.stdin)
    process.stdin.flush()
    return process


def _run_in_processes(runs: list[SweepRun], failed: dict[str, str]) -> None:
    slots = _slots(runs)
    waiting = _claimed(runs, failed)
    running: dict[int, tuple[SweepRun, BaseFileLock, subprocess.Popen[bytes]]] = {}
    if len(slots) == 1:  # that run's own process reports
        stop_heartbeat()
    bar = progress(None, "Sweep", total=sum(not run.is_finished() for run in runs), unit="runs", disable=len(slots) < 2)
    with deferred_signals() as signals, ExitStack() as held, bar:
        while not signals:
            for slot, more in enumerate(slots):
                if slot not in running and not signals and (found := next(waiting, None)):
                    run, claim = found
                    held.callback(claim.release)
                    running[slot] = run, claim, held.enter_context(_start(run, more, len(slots)))
            if not running:
                break
            time.sleep(0.1)
            for slot, (run, claim, process) in list(running.items()):
                if process.poll() is not None:
                    del running[slot]
                    process.communicate()
                    bar.update()
                    claim.release()
                    if process.returncode and not signals:
                        _fail(run, failed, f"its process ended with status {process.returncode}")
        # Only a signal leaves any. Each must save its run before `held` closes its pipe, which would end it at once.
        for _, _, process in running.values():
            process.send_signal(signals[0])
        for _, _, process in running.values():
            process.wait()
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
    run, more, plugins = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_the_sweep, daemon=True).start()
    start_logging()
    start_heartbeat()
    try:
        load_plugins(plugins)
        run.run(**more)
    except Interrupted as stop:
        return stop.exit_status
    except KeyboardInterrupt:
        return 130
    except UserError:
        return 2
    return 0
