"""Files, errors, the log and processes. What every folder needs is offered here, and none of it needs PyTorch."""

# ruff: noqa: F401
from collections.abc import Sequence
from typing import TypeVar

from tbps.utils.directory import (
    FIGURE_FORMATS,
    LOCK_SECONDS,
    PathLike,
    Plain,
    as_text,
    atomic_file,
    check_format,
    check_writable,
    copy_file,
    csv_bytes,
    digest,
    exclusive,
    file_digest,
    makedir,
    opened_text,
    printable,
    read_json,
    read_text,
    write_bytes,
    write_json,
    write_text,
)
from tbps.utils.downloads import download, fetching, model_file, split_revision
from tbps.utils.errors import (
    Interrupted,
    UnreadableImage,
    UnreadableVideo,
    UserError,
    did_you_mean,
    first_line,
    is_lost_worker,
    is_out_of_memory,
    refusing,
    require,
    without_password,
)
from tbps.utils.logs import (
    Progress,
    in_notebook,
    log,
    log_file,
    progress,
    start_heartbeat,
    start_logging,
    stop_heartbeat,
)
from tbps.utils.process import STOP_SIGNALS, collect_garbage_rarely, deferred_signals, is_first_process, package_version
from tbps.utils.results import LEAST_IDENTITIES, MODEL_LABELLED, EpochLine, Result, RunRecord, StepLine, Summary

T = TypeVar("T")


def chunks(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Cuts the items into runs of `size`. The last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]
