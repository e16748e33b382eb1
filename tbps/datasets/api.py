"""`tbps.sample`"""

from pathlib import Path

from tbps.datasets.sample import DEFAULT_IDENTITIES, write_sample
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError


def sample(folder: PathLike, identities: int = DEFAULT_IDENTITIES) -> Path:
    """Draws a data set in CUHK-PEDES's layout, as `tbps sample` does, and returns its folder."""
    folder = Path(folder)
    if (folder / "reid_raw.json").exists() or (folder / "imgs").exists():
        raise UserError(f"{folder} already holds a data set. Choose a new folder.")
    write_sample(folder, identities)
    return folder
