"""Imports plug-ins, which are modules that register what they add, and reads their code for a run's record."""

import ast
import dis
import hashlib
import inspect
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType

from tbps.settings.registry import ENTRIES, METHODS, METHODS_FOLDER
from tbps.utils import UserError, first_line

ENTRY_POINT_GROUP = "tbps.plugins"
COPIES = "plugins"  # the folder in which a run keeps their code
# Any other file in tbps/methods is a plug-in that was dropped there.
BUILT_IN_METHODS = (
    *("nafs", "cmpm", "clip", "irra", "rde", "tbps_clip"),
    *("phrases", "nam", "attributes", "cross_encoder", "tracks", "student"),
)
BOOKKEEPING = ("__firstlineno__", "__pydantic_", "__annotations")  # a class's attributes that change without its code

Code = dict[str, bytes]  # files, by their paths from the folder that they are imported from
_imported_code: dict[str, Code] = {}
_outputs: dict[int, object] = {}  # by id, the lists and dicts that were once empty, and so are for collecting results


def plugin_names(value: object, folder: Path = Path()) -> list[str]:
    """Turns one plug-in or several into a list. A file's path is made absolute, starting from `folder`."""
    names = [str(name) for name in (value if isinstance(value, list | tuple) else [value])]
    return list(dict.fromkeys(str((folder / name).resolve()) if name.endswith(".py") else name for name in names))


def load_plugins(names: Collection[str] = ()) -> None:
    """Imports the installed plug-ins, and each of `names`, files or modules, anew if it has been edited."""
    for name in (*_installed(), *names):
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


def plugin_code(plugins: Iterable[str], parts: Iterable[str]) -> tuple[Code, str]:
    """Reads the code of a run's plug-ins, and digests the share that its `parts`, such as "loss hinge", depend on."""
    named = {Path(name).stem if name.endswith(".py") else name for name in plugins}
    code = {path: text for module in named for path, text in _code_of(module).items()}
    others = named - {entry.module for key, entry in ENTRIES.items() if not key.startswith("dataset ")}
    used = {path: text for module in others for path, text in _code_of(module).items()}  # they may change anything
    for part in parts:
        if (entry := ENTRIES.get(part)) and (entry.from_plugin or entry.module in _installed()):
            files = _code_of(entry.module)
            used |= files or {part: _as_compiled(entry.value, {entry.module, entry.value.__module__})}
            with suppress(OSError, TypeError):  # a notebook's classes have no source
                code |= files or {f"{part}.txt": inspect.getsource(entry.value).encode()}
    return code, hashlib.sha256(repr(sorted(used.items())).encode()).hexdigest()[:10] if used else ""


def method_digest(method: str) -> str:
    """Digests the code that scoring depends on. A built-in method gives an empty text."""
    return plugin_code((), [f"method {method}"])[1]


def _as_compiled(value: object, modules: set[str]) -> bytes:
    """Describes a function or a class of a script or a notebook, with the others and the constants that it uses."""
    facts: list[object] = []
    followed: set[object] = set()
    names: dict[str, object] = {}
    for one in (waiting := [value]):
        match one:
            case property(fget=f) | staticmethod(__func__=f) | classmethod(__func__=f) | FunctionType(__wrapped__=f):  # type: ignore[misc]
                waiting.append(f)
            case FunctionType() | type() if one.__module__ not in modules or one in followed:
                facts.append(one.__name__)
            case FunctionType():
                followed.add(one)
                names = one.__globals__
                waiting += [one.__code__, one.__defaults__, *inspect.getclosurevars(one).nonlocals.values()]
            case type():
                followed.add(one)
                own = (item for item in vars(one).items() if not item[0].startswith(BOOKKEEPING))
                waiting += [*one.__bases__, *own]
            case CodeType():
                used = [names.get(step.argval) for step in dis.get_instructions(one) if step.opname == "LOAD_GLOBAL"]
                waiting += [one.co_code, one.co_names, one.co_consts, *used]
            case list() | dict() if not one:
                _outputs[id(one)] = one
            case tuple():
                waiting += one
            case list() | dict() if id(one) not in followed and id(one) not in _outputs:
                followed.add(id(one))
                waiting += one.items() if isinstance(one, dict) else one
            case bytes() | str() | float() | int() | object(tolist=_):  # type: ignore[misc]  # or a tensor
                facts.append(one)
    return repr(facts).encode()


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
        if (code := _code_of(module)) and _imported_code.get(module, code) != code:  # as while a notebook is open
            for path in _imported_code[module]:
                sys.modules.pop(path.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
        import_module(module)
        _imported_code[module] = _code_of(module)
    except UserError:
        raise
    except Exception as error:  # the plug-in's own code can raise anything
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
        raise UserError(
            f"Cannot load the plug-in {given}: {type(error).__name__}{place}: {first_line(error)}. "
            "Correct it, or give --plugin a .py file or the name of a module."
        ) from error
