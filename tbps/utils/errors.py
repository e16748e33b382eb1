"""The errors that a command reports as one message."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec

# The modules that each extra of pyproject.toml brings.
EXTRAS = {
    "captions": ("num2words",),
    "footage": ("av", "timm"),
    "open_clip": ("open_clip",),
    "postgres": ("psycopg", "pgvector"),
    "rde": ("sklearn",),
    "serve": ("argon2", "fastapi", "uvicorn"),
    "tensorboard": ("tensorboard",),
}
# What other code bases call some of the settings.
OTHER_NAMES = {
    "wd": "weight_decay",
    "lr": "learning_rate base_lr",
    "image_dir": "data dataset data_dir data_path data_root root root_dir images",
    "anno_dir": "annotations annotation_file captions labels",
    "num_epoches": "epochs epoch num_epochs num_epoch max_epochs n_epochs",
    "batch_size": "batch bs",
    "checkpoint_dir": "out output output_dir save_dir",
    "model_path": "model checkpoint ckpt weights",
    "adam_alpha": "momentum beta1",
    "adam_beta": "beta2",
    "image_size": "img_size imgsz resolution",
    "num_workers": "workers",
    "top_k": "k topk limit",
}


class UserError(ValueError):
    """A fault in the user's input. The message names the cause and the fix."""

    def __str__(self) -> str:
        return without_password(super().__str__())  # a database's URL may have been given in the wrong place


class UnreadableImage(UserError):
    """An image file is missing, damaged or too large."""


class UnreadableVideo(UserError):
    """A video file is missing, damaged or too large."""


class Interrupted(Exception):
    """A signal stopped the run, after it was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def without_password(text: str) -> str:
    """Hides any password in the text, be it in a URL or in a connection string of keywords."""
    text = re.sub(r"(?i)((?:password|pwd)\s*=\s*)('(\\.|[^'\\])*'|(\\ |\S)+)", r"\1***", text)
    return re.sub(r"(\w\w:/+[^:/\s]*:)(\S*|[^/@\n]*)(?=@)", r"\1***", text)


def require(purpose: str, *modules: str) -> None:
    """Refuses to go on without these modules, and names the extra that brings them."""
    for module in modules:
        if not find_spec(module):
            extra = next(name for name, brought in EXTRAS.items() if module in brought)
            raise UserError(f'{purpose} needs an optional extra. In the clone, run: pip install ".[{extra}]"')


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known name, or nothing if none is close."""
    bare = {one.lstrip("-"): one for one in known}
    word = name.lstrip("-").replace("-", "_")
    close = [ours for ours, theirs in OTHER_NAMES.items() if word in theirs.split() and ours in bare]
    close = close or get_close_matches(word, bare, n=1, cutoff=0.65)
    return f" Did you mean {bare[close[0]]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns the start of a library's error, to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def refusing(problem: str, fix: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's error into a `UserError` that states the `problem`, the library's reason and the `fix`.

    With no `errors` named, it takes any, since a damaged file can raise anything. A lack of memory is not the file's.
    """
    try:
        yield
    except UserError:
        raise
    except errors or Exception as error:  # noqa: B030
        if is_out_of_memory(error):
            raise MemoryError from None
        raise UserError(f"{problem}: {first_line(error).rstrip('.')}. {fix}") from None


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether memory has run out. On the CPU, PyTorch says so only in the text of a `RuntimeError`."""
    signs = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def is_lost_worker(error: BaseException) -> bool:
    """Whether a loader's worker process has died, which PyTorch reports as a `RuntimeError`."""
    return str(error).startswith("DataLoader worker (pid")
