"""Reads the code of plug-ins, so that a run can keep a copy of it and can tell when it has changed."""

import ast
import dis
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType

from tbps.settings.registry import ENTRIES, METHODS_FOLDER, installed_plugins

COPIES = "plugins"  # the folder in which a run keeps their code
BOOKKEEPING = ("__firstlineno__", "__pydantic_", "__annotations")  # a class's attributes that change without its code

Code = dict[str, bytes]  # files, by their paths from the folder that they are imported from
_outputs: dict[int, object] = {}  # by id, the lists and dicts that were once empty, and so are for collecting results


def plugin_code(plugins: Iterable[str], parts: Iterable[str]) -> tuple[Code, str]:
    """Reads the code of a run's plug-ins, and digests the share that its `parts`, such as "loss hinge", depend on."""
    named = {Path(name).stem if name.endswith(".py") else name for name in plugins}
    code = {path: text for module in named for path, text in code_of(module).items()}
    others = named - {entry.module for key, entry in ENTRIES.items() if not key.startswith("dataset ")}
    used = {path: text for module in others for path, text in code_of(module).items()}  # they may change anything
    for part in parts:
        if (entry := ENTRIES.get(part)) and (entry.from_plugin or entry.module in installed_plugins()):
            files = code_of(entry.module)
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


def code_of(module: str) -> Code:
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
