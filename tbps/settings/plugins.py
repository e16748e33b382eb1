"""Imports plug-ins: modules that register methods, losses or data sets when they are imported."""

import sys
import traceback
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from tbps.settings.registry import METHODS, METHODS_FOLDER
from tbps.utils.errors import UserError, first_line

ENTRY_POINT_GROUP = "tbps.plugins"
# Any other file in tbps/methods is a plug-in that was dropped there.
BUILT_IN_METHODS = (
    *("nafs", "cmpm", "clip", "irra", "rde", "tbps_clip"),
    *("nam", "attributes", "cross_encoder", "tracks", "student"),
)


def plugin_names(value: object, folder: Path = Path()) -> list[str]:
    """Turns one plug-in or several into a list. A file's path is made absolute, starting from `folder`."""
    names = [str(name) for name in (value if isinstance(value, list | tuple) else [value])]
    return list(dict.fromkeys(str((folder / name).resolve()) if name.endswith(".py") else name for name in names))


def load_plugins(names: Iterable[str] = ()) -> None:
    """Imports the installed plug-ins, and then each of `names`, which are files or modules."""
    for name in (*_installed(), *names):
        if name.endswith(".py"):
            _import(_as_module(Path(name).resolve()), name)
        elif name not in sys.modules:
            if str(Path.cwd()) not in sys.path and not find_spec(name.partition(".")[0]):
                sys.path.append(str(Path.cwd()))  # `python -m tbps` looks there, so `tbps` should too
            _import(name, name)


def load_named_plugins(flags: Mapping[str, object]) -> None:
    """Imports the installed plug-ins, and those that the setting `plugin` names."""
    load_plugins(plugin_names(flags.get("plugin", [])))


def load_method_file(name: str) -> None:
    """Imports one of the files that were found in tbps/methods. They need PyTorch, so this waits until one is used."""
    import_module(f"tbps.methods.{name}")


@cache
def _installed() -> list[str]:
    """Lists the entry points, and the files dropped into tbps/methods that may bring settings or losses."""
    dropped = [METHODS_FOLDER / f"{name}.py" for name in METHODS if name not in BUILT_IN_METHODS]
    return [
        *(f"tbps.methods.{file.stem}" for file in dropped if file.is_file() and b"register_" in file.read_bytes()),
        *(point.module for point in entry_points(group=ENTRY_POINT_GROUP)),
    ]


def _as_module(file: Path) -> str:
    """Makes the file importable by its name, which is how a loader's worker finds its classes again."""
    name = file.stem
    if not file.is_file():
        if name in sys.modules:  # a recipe names the file's old place, and --plugin has given its new one
            return name
        raise UserError(f"There is no plug-in file {file}. Check the path, or give its new place with --plugin.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    invalidate_caches()
    found = None if "." in name else find_spec(name)
    if not found or not found.origin or not Path(found.origin).is_file():
        raise UserError(f"Python cannot import {file} under the name {name!r}. Rename the file.")
    if Path(found.origin).read_bytes() != file.read_bytes():
        raise UserError(f"The plug-in {file} has the same name as the module {found.origin}. Rename the file.")
    return name


def _import(module: str, given: str) -> None:
    try:
        import_module(module)
    except UserError:
        raise
    except Exception as error:  # the plug-in's own code can raise anything
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        raise UserError(
            f"Cannot load the plug-in {given}: {type(error).__name__}{place}: {first_line(error)}. "
            "Correct it, or give --plugin a .py file or the name of a module."
        ) from error
