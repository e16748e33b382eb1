"""`tbps sample`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps.datasets.sample import DEFAULT_IDENTITIES, write_sample
from tbps.errors import UserError


def run(options: Namespace, flags: dict[str, Any]) -> None:
    folder = Path(options.folder)
    if (folder / "reid_raw.json").exists() or (folder / "imgs").exists():
        raise UserError(f"{folder} already holds a data set. Choose a new folder.")
    identities = DEFAULT_IDENTITIES if options.identities is None else options.identities
    write_sample(folder, identities)
    print(f"Wrote {identities} people to {folder}")
