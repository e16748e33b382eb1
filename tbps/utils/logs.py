"""The log and the progress bars."""

import io
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from tbps.utils.process import is_first_process

with warnings.catch_warnings(action="ignore"):  # that a notebook has no widgets; it then gets a bar in text
    from tqdm.auto import tqdm

LOGGED_SECONDS = 10
HANDLER_NAME = "tbps"
CHATTY = ("httpx", "httpcore", "huggingface_hub", "matplotlib", "filelock", "onnx_ir", "timm")


class _Console(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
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


class _LoggedProgress(tqdm):
    """Logs a line now and then, in place of a bar that a pipe or a file cannot show."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.format_dict["elapsed"] >= LOGGED_SECONDS:  # closing it gives an empty message
            logging.getLogger("tbps").info("%s", self)


def progress(
    items: Iterable[object] | None, title: str, *, leave: bool = False, logged: bool = False, **options: Any
) -> tqdm:
    """Shows a bar, where there is a terminal or a notebook for it. Elsewhere, progress may be `logged`."""
    shown = is_first_process() and (in_notebook() or sys.stderr.isatty())
    if logged and not shown:
        line = "{desc}: {n_fmt} of {total_fmt} {unit}, {remaining} left"
        options |= {"iterable": items, "mininterval": LOGGED_SECONDS, "miniters": 1, "bar_format": line}
        return _LoggedProgress(desc=title, leave=False, file=io.StringIO(), **options)
    return tqdm(items, title, leave=leave, dynamic_ncols=True, disable=not shown, **options)
