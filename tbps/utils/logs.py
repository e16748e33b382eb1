"""The log, the progress bars, and the heartbeat that fills a command's silences."""

import atexit
import io
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, TextIO, cast

from tbps.utils.directory import makedir
from tbps.utils.process import is_first_process

with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets; it then gets a bar in text
    from tqdm.auto import tqdm

LOGGED_SECONDS = 20  # between two lines of progress
SILENT_SECONDS = 25  # a log gets a line after this long, even if nothing has advanced
BEAT_SECONDS = 0.25
HANDLER_NAME = "tbps"
CHATTY = ("httpx", "httpcore", "huggingface_hub", "matplotlib", "filelock", "onnx_ir", "timm")
# A process that turns the spinner while no beat reaches it. Opening a large tokenizer stops all threads for seconds.
STAND_IN = r"""
import itertools, os, select, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
for mark in itertools.cycle(b"|/-\\"):
    if not select.select([0], [], [], 1)[0]:
        os.write(2, b"%c\b" % mark)
    elif not os.read(0, 1):
        break
"""

log = logging.getLogger("tbps")  # the whole package writes to this one
progress_log = logging.getLogger("tbps.progress")
_finished_work = threading.Event()


class _Console(logging.StreamHandler):
    logged_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        _Console.logged_at = time.monotonic()
        if record.name == progress_log.name and self.stream.isatty() and sys.stderr.isatty():
            return  # the bar shows it
        with tqdm.external_write_mode(file=self.stream):
            super().emit(record)


class _ToRoot(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger().handle(record)


class _File(logging.FileHandler):
    def __init__(self, path: Path) -> None:
        makedir(path.parent)
        super().__init__(path, encoding="utf-8", errors="replace")
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        self._failed = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exception(), OSError):
            super().handleError(record)
        elif not self._failed:  # logging would print a traceback for every line
            self._failed = True
            print(
                f"Cannot write the log {self.baseFilename}: {error.strerror}. It will be incomplete.", file=sys.stderr
            )

    def close(self) -> None:
        with suppress(OSError):  # `handleError` has said so
            super().close()


def start_logging(file: Path | None = None, console: TextIO | None = None, level: int = logging.INFO) -> None:
    """Logs to the console and to `file`, in place of an earlier call's. Under torchrun, one process logs."""
    root = logging.getLogger()
    for handler in [handler for handler in root.handlers if handler.name == HANDLER_NAME]:
        root.removeHandler(handler)
        handler.close()
    handlers: list[logging.Handler] = [_Console(console or sys.stdout) if is_first_process() else logging.NullHandler()]
    if file and is_first_process():
        handlers.append(_File(file))
    for handler in handlers:
        handler.name = HANDLER_NAME
        handler.addFilter(lambda record: record.levelno > logging.WARNING or not record.name.startswith(CHATTY))
        root.addHandler(handler)
    root.setLevel(level)
    progress_log.setLevel(logging.INFO)


@contextmanager
def log_file(path: Path) -> Iterator[None]:
    """Copies tbps's log to `path` meanwhile. The host program's handlers get just what they got before."""
    shown = log.getEffectiveLevel()
    handlers: list[logging.Handler] = [_File(path)] if is_first_process() else []
    if log.propagate:  # propagation would ignore the root logger's level
        handlers.append(_ToRoot(shown))
    with ExitStack() as undo:
        undo.callback(log.setLevel, log.level)
        undo.callback(setattr, log, "propagate", log.propagate)
        log.setLevel(min(shown, logging.INFO))
        log.propagate = False
        for handler in handlers:
            log.addHandler(undo.enter_context(closing(handler)))
            undo.callback(log.removeHandler, handler)
        yield


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel, whose output is no terminal but can show a bar."""
    return "ipykernel" in sys.modules and not sys.stderr.isatty()


class Progress(tqdm):
    """A bar that also logs a line now and then, since a file cannot show a bar."""

    details = ""  # ends that line
    _logged_at = 0.0

    def update(self, n: float | None = 1) -> None:
        if super().update(n or 0) and (elapsed := self.format_dict["elapsed"]) >= self._logged_at + LOGGED_SECONDS:
            self._logged_at = elapsed
            progress_log.info("%s", self.line())

    def line(self) -> str:
        """Puts the progress into words."""
        state: dict[str, Any] = dict(self.format_dict)
        words = "{desc}: {n:,} of {total:,} {unit}, {remaining} left" if self.total else "{desc}: {n:,} {unit}"
        state.update(bar_format=words, unit="done" if state["unit"] == "it" else state["unit"])
        return self.format_meter(**state) + self.details


def progress(items: Iterable[object] | None, title: str, **options: Any) -> Progress:
    """Logs the progress, and shows a bar where there is a terminal or a notebook for one."""
    options = {"leave": False, "miniters": 1, "disable": not is_first_process(), "dynamic_ncols": True} | options
    if not in_notebook() and not sys.stderr.isatty():
        options |= {"file": io.StringIO(), "mininterval": LOGGED_SECONDS / 4}
    return Progress(items, title, **options)


def _beat() -> None:
    """Turns a spinner in a terminal, and logs a line whenever the log has been silent for long."""
    started = _Console.logged_at = time.monotonic()
    command = [sys.executable, "-ISc", STAND_IN] if sys.stderr.isatty() and os.name == "posix" else None
    with Popen(command, bufsize=0, stdin=PIPE, stderr=sys.stderr) if command else nullcontext() as stand_in:
        while is_first_process() and not _finished_work.wait(BEAT_SECONDS):
            if stand_in and stand_in.stdin and stand_in.poll() is None:
                stand_in.stdin.write(b".")
            bars: list[Any] = [bar for bar in cast(Any, tqdm)._instances.copy() if hasattr(bar, "start_t")]
            if time.monotonic() - _Console.logged_at > SILENT_SECONDS:
                lines = [bar.line() for bar in bars if isinstance(bar, Progress)]
                progress_log.info("%s", "; ".join(lines) or f"Still working after {time.monotonic() - started:.0f} s")
            if sys.stderr.isatty() and bars:
                bars[0].refresh()  # its clock goes on, however long a step takes
            elif sys.stderr.isatty():  # the cursor steps back, so whatever is written next covers the spinner
                os.write(sys.stderr.fileno(), b"%c\b" % b"|/-\\"[int(time.monotonic() / BEAT_SECONDS) % 4])


def start_heartbeat() -> None:
    """Keeps this process from falling silent, until it exits or calls `stop_heartbeat`."""
    atexit.register(stop_heartbeat)
    threading.Thread(target=_beat, daemon=True).start()


def stop_heartbeat() -> None:
    """Says that the command only waits from now on, as a server does."""
    _finished_work.set()
    if sys.stderr.isatty():
        print(end=" \b", file=sys.stderr, flush=True)
