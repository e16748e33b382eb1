"""`tbps.forget`"""

from datetime import datetime

from tbps.footage.times import parse_cut_off
from tbps.search.indexing.forgetting import Forgotten, forget_in
from tbps.search.stores.opening import open_store
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError


def forget(index: PathLike, *targets: int | PathLike, before: str | datetime | None = None) -> Forgotten:
    """Erases matches by their numbers, and files or folders by their paths, as `tbps forget` does.

    A number stands for its whole track. Copies of a file are erased with it. The files themselves are not touched.
    `before` erases everyone who was seen before a time, or longer ago than a period such as "30d".
    """
    if not targets and not before:
        raise UserError("Say what to forget: a match's number, a file or a folder, or a time with --before.")
    cut_off = parse_cut_off(before) if before else None
    return forget_in(open_store(index), targets, cut_off)
