"""`tbps index`"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps.api.index import build_index
from tbps.search.indexing import describe_passed_over
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: dict[str, Any]) -> None:
    start_logging()
    names = ("drop_missing", "detect", "detector", "detection_threshold", "fps")
    more = {name: getattr(options, name) for name in names if hasattr(options, name)}
    changes, _ = build_index(Path(options.folder), out := Path(options.out), **more, **flags)
    for message in filter(None, [*changes.unreadable, describe_passed_over(changes)]):
        print(message, file=sys.stderr)
    done = "images encoded" if changes.people is None else f"files scanned with {changes.people:,} people or tracks"
    print(
        f"{out}: {changes.encoded:,} {done}, {changes.unchanged:,} unchanged, {changes.dropped:,} dropped, "
        f"{len(changes.unreadable):,} unreadable"
    )
