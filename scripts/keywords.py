"""Prints tbps/settings/keywords.py, from the declarations. After changing a setting, run:

python scripts/keywords.py > tbps/settings/keywords.py
"""

import json
from collections.abc import Iterable
from typing import Literal, get_args, get_origin

from tbps.settings import ABOUT, scopes
from tbps.settings.registry import FIELDS, PLUGIN_SETTINGS

HEAD = '''"""The settings as typed keywords, for an editor to complete. scripts/keywords.py generates this file."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypedDict

from tbps.utils.directory import PathLike

Several = PathLike | int | Sequence[PathLike | float] | Mapping[str, str | float]  # or as typed, such as "0,1"'''
# Each class has its base's keywords too.
CLASSES = (
    ("MachineKeywords", "TypedDict", "Where a model runs.", scopes.MACHINE),
    ("CaptionKeywords", "MachineKeywords", "Of `caption`.", (*scopes.CAPTION, "plugin")),
    ("ModelKeywords", "MachineKeywords", "Of a model that is used.", scopes.MODEL),
    ("TestKeywords", "ModelKeywords", "Of `test`.", (*scopes.MODEL, *scopes.TEST_DATA)),
    ("TrainKeywords", "TestKeywords", "Of `train`.", [name for name in ABOUT if ABOUT[name].flag and name != "recipe"]),
)


def annotation(name: str) -> str:
    declared = FIELDS[name].annotation
    if get_origin(declared) is Literal:
        spelled = f"Literal[{', '.join(map(json.dumps, get_args(declared)))}]"
        return spelled if len(spelled) < 90 else "str"
    if declared is str:  # only those that are declared as `Text` take a path
        return "PathLike" if len(FIELDS[name].metadata) > 1 else "str"
    return next((kind.__name__ for kind in (bool, int, float) if declared is kind), "Several")


def declarations(names: Iterable[str]) -> str:
    return "\n".join(f"    {name}: {annotation(name)}" for name in names if name not in PLUGIN_SETTINGS)


def module() -> str:
    known = {"TypedDict": set[str]()}
    parts = [HEAD]
    for name, base, text, keywords in CLASSES:
        known[name] = known[base] | set(keywords)
        own = declarations(keyword for keyword in keywords if keyword not in known[base])
        parts.append(f'class {name}({base}, total=False):\n    """{text}"""\n\n{own}')
    return "\n\n\n".join(parts)


if __name__ == "__main__":
    print(module())
