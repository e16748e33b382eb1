"""The log, the progress bars, and the heartbeat that fills a command's silences."""

import io
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from tbps.utils.process import is_first_process

with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets; it then gets a bar in text
    from tqdm.auto import tqdm

LOGGED_SECONDS = 20  # between two lines of progress
SILENT_SECONDS = 25  # a log gets a line after this long, even if nothing has advanced
BEAT_SECONDS = 0.5
PROMPTS = ("getpass", "cmd", "pdb")  # while these modules wait for the user's typing, nothing is drawn
HANDLER_NAME = "tbps"
CHATTY = ("httpx", "httpcore", "huggingface_hub", "matplotlib", "filelock", "onnx_ir", "timm")

progress_log = logging.getLogger("tbps.progress")
_finished_work = threading.Event()


class _Console(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name == progress_log.name and self.stream.isatty() and sys.stderr.isatty():
            return  # the bar shows it
        with tqdm.external_write_mode(file=self.stream):
            super().emit(record)


class _ToRoot(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger().handle(record)


class _File(logging.FileHandler):
    def __init__(self, path: Path) -> None:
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
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if is_first_process():
        handlers = [_Console(console or sys.stdout)]
        if file:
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
    logger = logging.getLogger("tbps")
    level = logger.level
    propagate = logger.propagate
    shown = logger.getEffectiveLevel()
    handlers: list[logging.Handler] = [_File(path)] if is_first_process() else []
    if propagate:  # propagation would ignore the root logger's level
        handlers.append(_ToRoot(shown))
    logger.setLevel(min(shown, logging.INFO))
    logger.propagate = False
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.propagate = propagate
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel, whose output is no terminal but can show a bar."""
    return "ipykernel" in sys.modules and not sys.stderr.isatty()


class Progress(tqdm):
    """A bar that also logs a line now and then, since a file cannot show a bar."""

    details = ""  # ends that line
    _logged_at = 0.0

    def update(self, n: float | None = 1) -> None:
        if super().update(n) and self.last_print_t - (self._logged_at or self.start_t) >= LOGGED_SECONDS:
            self._logged_at = self.last_print_t
            progress_log.info("%s", self.line())

    def line(self) -> str:
        """Puts the progress into words."""
        unit = "done" if self.unit == "it" else self.unit
        words = "{desc}: {n:,} of {total:,} {unit}, {remaining} left" if self.total else "{desc}: {n:,} {unit}"
        return self.format_meter(**self.format_dict | {"bar_format": words, "unit": unit}) + self.details


def progress(items: Iterable[object] | None, title: str, **options: Any) -> Progress:
    """Logs the progress, and shows a bar where there is a terminal or a notebook for one."""
    options = {"leave": False, "miniters": 1, "disable": not is_first_process(), "dynamic_ncols": True} | options
    if not in_notebook() and not sys.stderr.isatty():
        options |= {"file": io.StringIO(), "mininterval": LOGGED_SECONDS / 4}
    return Progress(items, title, **options)


class _Heartbeat(threading.Thread):
    """Gives a sign of life whenever the terminal or the log has been silent."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.started = time.monotonic()
        self.written = dict.fromkeys((True, False), self.started)  # when a terminal, and when a file, last got text
        self.drawn = ""

    def draw(self, status: str) -> None:
        """Replaces the status on the screen. It takes no lock, which a forked worker could inherit."""
        if width := max(len(status), len(self.drawn)):
            self.drawn = status
            os.write(sys.stderr.fileno(), f"\r{status:{width}}\r".encode())

    def write(self, stream: TextIO, text: str) -> int:
        """Takes the status off the screen, and then writes."""
        self.written[stream.isatty()] = time.monotonic()
        self.draw("")
        return type(stream).write(stream, text)

    def run(self) -> None:
        while is_first_process() and not _finished_work.wait(BEAT_SECONDS):
            if sys._current_frames()[threading.main_thread().ident or 0].f_globals.get("__name__") in PROMPTS:
                continue
            now = time.monotonic()
            status = f"Working, {tqdm.format_interval(now - self.started)} so far"
            bar = min((bar for bar in tqdm._instances.copy() if hasattr(bar, "start_t")), default=None)  # the top one
            if now - self.written[False] > SILENT_SECONDS:
                self.written[False] = now
                progress_log.info("%s", bar.line() if isinstance(bar, Progress) else status)
            if sys.stderr.isatty() and now - self.written[True] > BEAT_SECONDS:
                if bar is None:
                    self.draw(status)
                else:
                    bar.refresh()


@contextmanager
def heartbeat() -> Iterator[None]:
    """Keeps a command from falling silent, until the block ends or `stop_heartbeat` is called."""
    beat = _Heartbeat()
    streams = {sys.stdout, sys.stderr}
    for stream in streams:
        vars(stream)["write"] = partial(beat.write, stream)
    _finished_work.clear()
    beat.start()
    try:
        yield
    finally:
        stop_heartbeat()
        beat.join()
        beat.draw("")
        for stream in streams:
            vars(stream).pop("write", None)  # a command may run within another


def stop_heartbeat() -> None:
    """Says that the command only waits from now on, as a server does."""
    _finished_work.set()
