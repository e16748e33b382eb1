"""Imports plug-ins, which are modules that register what they add."""

import sys
import traceback
from collections.abc import Collection, Mapping
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

from tbps.settings.plugin_code import Code, code_of
from tbps.settings.registry import ENTRIES, installed_plugins
from tbps.utils import UserError, first_line

_imported_code: dict[str, Code] = {}


def plugin_names(value: object, folder: Path = Path()) -> list[str]:
    """Turns one plug-in or several into a list. A file's path is made absolute, starting from `folder`."""
    names = [str(name) for name in (value if isinstance(value, list | tuple) else [value])]
    return list(dict.fromkeys(str((folder / name).resolve()) if name.endswith(".py") else name for name in names))


def load_plugins(names: Collection[str] = ()) -> None:
    """Imports the installed plug-ins, and each of `names`, files or modules, anew if it has been edited."""
    for name in (*installed_plugins(), *names):
        if name.endswith(".py"):
            _import(_as_module(Path(name).resolve()), name)
        elif name in names or name not in sys.modules:
            if name not in sys.modules and str(Path.cwd()) not in sys.path and not find_spec(name.partition(".")[0]):
                sys.path.append(str(Path.cwd()))  # `python -m tbps` looks there, so `tbps` should too
            _import(name, name)


def load_named_plugins(flags: Mapping[str, object]) -> None:
    """Imports the installed plug-ins, and those that the setting `plugin` names."""
    load_plugins(plugin_names(flags.get("plugin", [])))


def plugin_modules() -> list[str]:
    """Lists the imported modules that have registered a part."""
    return sorted({entry.module for entry in ENTRIES.values() if entry.from_plugin} & sys.modules.keys())


def _as_module(file: Path) -> str:
    """Makes the file importable by its name, which is how a loader's worker finds its classes again."""
    name = file.stem
    loaded = Path(getattr(sys.modules.get(name), "__file__", None) or file)
    is_copy, has_copy = ((path.parent.parent / "settings.toml").is_file() for path in (file, loaded))
    if name in sys.modules and (not file.is_file() or (is_copy and not has_copy)):
        return name  # --plugin has given a newer file than a recipe's old place, or than a run's copy
    if not file.is_file():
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
        if (code := code_of(module)) and _imported_code.get(module, code) != code:  # as while a notebook is open
            for path in _imported_code[module]:
                sys.modules.pop(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
        import_module(module)
        _imported_code[module] = code_of(module)
    except UserError:
        raise
    except Exception as error:  # the plug-in's own code can raise anything
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        raise UserError(
            f"Cannot load the plug-in {given}: {type(error).__name__}{place}: {first_line(error)}. "
            "Correct it, or give --plugin a .py file or the name of a module."
        ) from error
