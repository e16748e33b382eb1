"""The log and the progress bars."""

import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

HANDLER_NAME = "tbps"
CHATTY = ("httpx", "httpcore", "huggingface_hub", "matplotlib", "filelock")


class _Console(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(file=self.stream):
            super().emit(record)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0" or "LOCAL_RANK" not in os.environ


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
            handlers.append(logging.FileHandler(file, encoding="utf-8", errors="replace"))
            handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for handler in handlers:
        handler.name = HANDLER_NAME
        handler.addFilter(lambda record: record.levelno > logging.WARNING or not record.name.startswith(CHATTY))
        root.addHandler(handler)
    root.setLevel(level)


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
    """A bar, where there is a terminal to show it."""
    return tqdm(items, title, leave=False, dynamic_ncols=True, disable=None if is_first_process() else True, **options)
