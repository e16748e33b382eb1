"""Describes the public names, flags and routes of whichever tbps is imported."""

import argparse
import inspect
import pkgutil
from functools import cached_property
from importlib import import_module

import tbps

NAFS_MODULES = ("config", "datasets.pedes", "models.model", "utils.directory", "utils.metric")


def parameters(function):
    """Such as ["folder", "model=", "*shortlist="]: `=` marks a default, and `*` a keyword-only parameter."""
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # an exception that keeps Python's own constructor
        return ["..."]
    marks = {inspect.Parameter.KEYWORD_ONLY: "*"}
    return [
        "..."
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        else marks.get(p.kind, "") + p.name + ("" if p.default is p.empty else "=")
        for p in found
    ]


def _members(cls):
    for name, member in vars(cls).items():
        if name.startswith(("_", "model_")):
            continue
        if isinstance(member, property | cached_property):
            yield name, None
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield name, parameters(getattr(cls, name))


def public_names():
    """For each `module:name`, the parameters of a function or class, or None for a property or a constant."""
    modules = [found.name for found in pkgutil.walk_packages(tbps.__path__, "tbps.") if "__main__" not in found.name]
    names = {f"tbps:{name}": parameters(getattr(tbps, name)) for name in tbps.__all__}
    for module in map(import_module, (*modules, *NAFS_MODULES)):
        exported = module.__name__ in NAFS_MODULES or module.__name__ == "tbps.utils.metric"
        source = inspect.getsource(module)
        for name, value in vars(module).items():
            if name.startswith("_"):
                continue
            key = f"{module.__name__}:{name}"
            if inspect.isfunction(value) or inspect.isclass(value):
                if exported or value.__module__ == module.__name__ or name == "METHOD":
                    names[key] = parameters(value)
                if inspect.isclass(value) and value.__module__ == module.__name__ and name != "METHOD":
                    names |= {f"{key}.{member}": found for member, found in _members(value)}
            elif name.isupper() and (f"\n{name} = " in source or f"\n{name}: " in source):
                names[key] = None
    return names


def flags():
    from tbps.cli import build_parser

    commands = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {name: sorted(parser._option_string_actions) for name, parser in commands.choices.items()}


def routes():
    from tbps.search.server import create_app

    return {
        f"{verb.upper()} {path}": sorted(parameter["name"] for parameter in route.get("parameters", []))
        for path, verbs in create_app(None).openapi()["paths"].items()
        for verb, route in verbs.items()
    }
