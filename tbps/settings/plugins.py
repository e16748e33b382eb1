"""Imports plug-ins, which are modules that register what they add, and reads their code for a run's record."""

import ast
import inspect
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from tbps.settings.registry import ENTRIES, METHODS, METHODS_FOLDER
from tbps.utils import UserError, first_line

ENTRY_POINT_GROUP = "tbps.plugins"
COPIES = "plugins"  # the folder in which a run keeps their code
# Any other file in tbps/methods is a plug-in that was dropped there.
BUILT_IN_METHODS = (
    *("nafs", "cmpm", "clip", "irra", "rde", "tbps_clip"),
    *("phrases", "nam", "attributes", "cross_encoder", "tracks", "student"),
)

Code = dict[str, bytes]  # files, by their paths from the folder that they are imported from
_imported_code: dict[str, Code] = {}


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


def plugin_code(plugins: Iterable[str], parts: Iterable[str]) -> tuple[Code, Code]:
    """Reads the code of a run's plug-ins, and that share of it which its `parts`, such as "loss hinge", depend on."""
    named = {Path(name).stem if name.endswith(".py") else name for name in plugins}
    others = named - {entry.module for key, entry in ENTRIES.items() if not key.startswith("dataset ")}
    used = {path: text for module in others for path, text in _code_of(module).items()}  # they may change anything
    for part in parts:
        if (entry := ENTRIES.get(part)) and (entry.from_plugin or entry.module in _installed()):
            with suppress(OSError, TypeError):  # a notebook's classes have no source
                used |= _code_of(entry.module) or {f"{part}.txt": inspect.getsource(entry.value).encode()}
    return {path: text for module in named for path, text in _code_of(module).items()} | used, used


def _code_of(module: str) -> Code:
    """Reads a module, and the user's others that it imports. A script gives nothing, as it also holds the settings."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if module == "__main__" or file.suffix != ".py":
        return {}
    root = file.parents[module.count(".") + (file.stem == "__init__")]
    own = root / module.partition(".")[0] if root.name.endswith("-packages") else root
    code: Code = {}
    for path in (waiting := [file]):
        if path.is_file() and (name := path.relative_to(root).as_posix()) not in code:
            code[name] = path.read_bytes()
            waiting += [one for one in _imported_files(path, root) if one.is_relative_to(own)]
    return code


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """Yields every file outside tbps that the imports of `file` could mean."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        base, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (base, *(f"{base}.{one.name}" for one in node.names)):
                stem = (file.parents[level - 1] if level else root).joinpath(*name.split("."))
                if not stem.is_relative_to(METHODS_FOLDER.parent):
                    yield from (Path(f"{stem}.py"), stem / "__init__.py")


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
        if _imported_code.get(given, code := _code_of(module)) != code:  # it was edited while a notebook was open
            for path in _imported_code[given]:
                sys.modules.pop(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
        import_module(module)
        _imported_code[given] = _code_of(module)
    except UserError:
        raise
    except Exception as error:  # the plug-in's own code can raise anything
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        raise UserError(
            f"Cannot load the plug-in {given}: {type(error).__name__}{place}: {first_line(error)}. "
            "Correct it, or give --plugin a .py file or the name of a module."
        ) from error
