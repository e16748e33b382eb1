"""The first check of a data set, which is made before any large library is imported."""

import glob
from pathlib import Path

from tbps.utils.errors import UserError


def check_paths(image_dir: str, anno_dir: str) -> None:
    """Refuses folders that do not exist."""
    if not image_dir:
        raise UserError("--image_dir is missing. Give the data set's folder, or try `tbps train --recipe demo`.")
    if not Path(image_dir).is_dir():
        raise UserError(f"--image_dir {image_dir} is not a folder. Give the data set's folder or its imgs/.")
    if anno_dir and not Path(anno_dir).exists() and not glob.glob(anno_dir):  # noqa: PTH207
        raise UserError(f"--anno_dir {anno_dir} does not exist. Give the annotation file or its folder.")
