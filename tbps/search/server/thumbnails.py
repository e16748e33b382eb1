"""Makes the pictures that the server sends, within bounded memory, and without holding up a search."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tbps.search.pictures import file_problem
from tbps.search.records import Match

T = TypeVar("T")

DECODERS = 2  # each may hold a whole photograph
CHECKERS = 16
CHECK_SECONDS = 20


def _check(match: Match) -> str:
    if not (problem := file_problem(match)):
        try:
            with Path(match.path).open("rb") as file:
                file.read(1)
        except OSError:
            return "cannot be read"
    return problem


class Thumbnails:
    """A file is first touched in one pool of threads, and only then decoded in another.

    A file on a drive that has stopped answering thus holds one thread of the first, however often it is asked for.
    """

    def __init__(self) -> None:
        self._checkers, self._decoders = ThreadPoolExecutor(CHECKERS), ThreadPoolExecutor(DECODERS)
        self._cutter = ThreadPoolExecutor(1)
        self._checking: dict[tuple[str, object], Future[str]] = {}

    async def problem(self, match: Match) -> str:
        """Why the match's file cannot be shown, or ""."""
        key = match.path, match.file
        if (check := self._checking.get(key)) is None:
            check = self._checking[key] = self._checkers.submit(_check, match)
            check.add_done_callback(lambda _: self._checking.pop(key))
        try:
            return await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(check)), CHECK_SECONDS)
        except TimeoutError:
            return "does not answer"

    async def decode(self, work: Callable[[], T]) -> T:
        """Does `work`, which opens pictures, in its turn."""
        return await asyncio.wrap_future(self._decoders.submit(work))

    async def cut(self, work: Callable[[], T]) -> T:
        """Likewise for a clip, which takes so long that no picture may wait for it."""
        return await asyncio.wrap_future(self._cutter.submit(work))
