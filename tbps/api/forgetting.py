"""`tbps.forget`"""

from pathlib import Path

from tbps.gallery.folder_store import FolderStore
from tbps.gallery.forgetting import Forgotten, forget_in
from tbps.utils.directory import PathLike


def forget(index: PathLike, *targets: int | PathLike) -> Forgotten:
    """Erases matches by their numbers, and files or folders by their paths, as `tbps forget` does.

    A number stands for its whole track. Copies of a file are erased with it. The files themselves are not touched.
    """
    return forget_in(FolderStore(Path(index)), targets)
