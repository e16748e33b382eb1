"""Which sightings a search may give: those of one camera, or from one span of time."""

import math
import os
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self

from tbps.footage.times import parse_time
from tbps.utils.directory import PathLike
from tbps.utils.errors import UserError, did_you_mean


class Filter(NamedTuple):
    """What the matches must meet."""

    within: str = ""  # a folder or a file
    spans: tuple[tuple[float, float], ...] = ()  # in seconds since 1970. A track has to overlap one, if there are any

    @classmethod
    def parse(cls, within: PathLike | None, after: str | datetime | None, before: str | datetime | None) -> Self:
        """From what a user gave. A span within the hour that clocks repeat means both of its turns."""
        firsts, lasts = parse_time(after) if after else [-math.inf], parse_time(before) if before else [math.inf]
        if firsts[0] >= lasts[-1] or (after and after == before):
            raise UserError(f"The start, {after}, is not earlier than the end, {before}, so nothing could match.")
        is_twice = len(firsts) == len(lasts) == 2 and firsts[0] < lasts[0] < firsts[1]
        spans = tuple(zip(firsts, lasts, strict=True)) if is_twice else ((firsts[0], lasts[-1]),)
        return cls(os.fspath(within or ""), spans if after or before else ())


def unknown_place(given: str, cameras: list[str]) -> UserError:
    """The error for a `within` that the index does not have."""
    hint = did_you_mean(given, cameras) or (f" It has: {', '.join(cameras[:20])}." if cameras else "")
    return UserError(f"The index has no folder or file {given}.{hint}")


def relative_name(root: Path, path: PathLike) -> bytes:
    """A path as the index of `root` names it. It may be absolute, or start from `root` or from the current folder."""
    text = os.fspath(path)
    given = Path(text if (root / text).exists() else text.replace("\\", "/"))
    # Only its folder is resolved, since an indexed file may itself be a link to somewhere else.
    from_here = given.resolve() if given.is_dir() else given.parent.resolve() / given.name
    if from_here.is_relative_to(root) and (given.is_absolute() or not (root / given).exists()):
        given = from_here.relative_to(root)
    elif from_here.is_relative_to(root) and from_here.exists() and not from_here.samefile(root / given):
        raise UserError(f"{path} could mean {root / given} or {from_here}. Give the whole path.")
    name = Path(os.path.normpath(given)).as_posix()
    return b"" if name == "." else os.fsencode(name)
