"""Finds a checkpoint, and opens it whoever wrote it."""

from pathlib import Path

from tbps.models.checkpoint.bundle import open_bundle
from tbps.models.checkpoint.format import FORMAT_VERSION, Checkpoint, migrated
from tbps.models.export_format import find_export
from tbps.models.model import ImportedModel, method_class
from tbps.models.run_folder import BEST, LAST
from tbps.settings import METHODS
from tbps.settings.migrations import upgraded
from tbps.utils.aliases import Plain
from tbps.utils.errors import UserError
from tbps.utils.tensor_files import read_tensor_file


class NotACheckpoint(UserError):
    """The file opens, but holds something else, such as a CNN's weights."""


def find_checkpoint(path: str | Path) -> Path:
    """The file that `path` means. A run's folder means its best checkpoint."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"There is no checkpoint {path}. Give a checkpoint file or a run's folder.")
    if not path.is_dir():
        return path
    for best in (path / BEST, path / BEST.name):
        if best.is_file():
            return best
    if (path / "best.pth").is_file():  # IRRA's and RDE's name
        return path / "best.pth"
    hint = "Give the folder of a run's checkpoints, or of an export."
    if (path / LAST).is_file():
        hint = f"Name {path / LAST} itself."
    elif (path / "config.json").is_file():
        hint = "It looks like a model of transformers: give it as the backbone."
    raise UserError(f"{path} holds no {BEST}. {hint}")


def open_checkpoint(path: str | Path, *, mapped: bool = True) -> Checkpoint:
    """A `mapped` file's tensors are read only when used. Windows refuses to replace a file while it is mapped."""
    if folder := find_export(path):
        return open_bundle(folder)
    path = find_checkpoint(path)
    content = read_tensor_file(path, mapped=mapped)
    if "format_version" in content:
        if content["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise UserError(f"{path} has format version {content['format_version']}, which needs a newer tbps.")
        if missing := [key for key in ("network", "settings", "parts", "data", "best") if key not in content]:
            raise NotACheckpoint(f"{path} is not a whole checkpoint of tbps: it lacks {missing[0]!r}. Use another.")
        return Checkpoint(path, migrated(content), content["network"], upgraded(content["settings"], path))
    if imported := _imported(content):
        return Checkpoint(path, content, imported.weights, imported.settings, imported)
    raise NotACheckpoint(f"{path} is not a checkpoint of tbps, NAFS, IRRA or RDE. Give one that their training wrote.")


def _imported(content: Plain) -> ImportedModel | None:
    """Each method knows the files of its own original."""
    return next(filter(None, (method_class(name).import_checkpoint(content) for name in list(METHODS))), None)


def selection(checkpoint: Checkpoint) -> str:
    """How the model was chosen among its run's: a key of `evaluation.results.SELECTIONS`."""
    if checkpoint.exported:
        return checkpoint.exported.origin.selected_on
    if checkpoint.imported:
        return "nafs" if checkpoint.from_nafs else "unknown"
    best = checkpoint.path.parent / BEST
    outdone = best.is_file() and open_checkpoint(best).step != checkpoint.step
    return checkpoint.settings["select_on"] if checkpoint.was_best and not outdone else "none"
