"""Prints docs/settings.md, from the declarations. After changing a setting, run:

python scripts/settings_reference.py > docs/settings.md
"""

from collections import defaultdict

from tbps.cli.parser import setting_help
from tbps.settings import ABOUT
from tbps.settings.registry import FIELDS, PLUGIN_SETTINGS
from tbps.settings.resolved import as_typed

INTRODUCTION = """# Settings

Each setting is a flag of `tbps train` (`--batch_size 32`), a key in a recipe (`batch_size = 32`), and a keyword of
`tbps.train` (`batch_size=32`). A setting that is true or false is turned on by `--flip_test` and off by
`--no_flip_test`. The defaults are NAFS's; a [recipe](methods.md) replaces many of them.

A resumed run must have the same settings as before, except for those marked **free**. A setting marked **shape**
decides the network's shape, so a checkpoint fixes it for `test` and `--init_from`.

`scripts/settings_reference.py` generates this page from the code."""


def reference() -> str:
    rows = defaultdict(list)
    for name, about in ABOUT.items():
        if about.flag and name not in PLUGIN_SETTINGS:
            default = as_typed(name, FIELDS[name].default)
            marks = ", ".join(mark for mark in ("free", "shape") if getattr(about, mark))
            cells = (f"`{name}`", f"`{default}`" if default else "", setting_help(name).replace("<", "&lt;"), marks)
            rows[about.group].append(f"| {' | '.join(cells)} |")
    header = "| Setting | Default | Meaning | |\n|---|---|---|---|"
    tables = [f"## {title.capitalize()}\n\n{header}\n" + "\n".join(lines) for title, lines in rows.items()]
    return "\n\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    print(reference())
