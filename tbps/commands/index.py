"""`tbps index`"""

import sys
from argparse import Namespace
from pathlib import Path

from tbps.aliases import Flags
from tbps.api.index import build_index
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    names = ("drop_missing", "new_model", "detect", "detector", "detection_threshold", "fps")
    more = {name: getattr(options, name) for name in (*names, "time_zone", "clock_offset")}
    changes, _ = build_index(Path(options.folder), out := Path(options.out), **more, **flags)
    for message in changes.messages():
        print(message, file=sys.stderr)
    if changes.encoded_again:
        print(f"{out}: {changes.encoded_again:,} images encoded again with the new model")
    done = "images encoded" if changes.people is None else f"files scanned with {changes.people:,} people or tracks"
    print(
        f"{out}: {changes.encoded:,} {done}, {changes.unchanged:,} unchanged, {changes.dropped:,} dropped, "
        f"{len(changes.unreadable):,} unreadable"
        + (f", {len(changes.held_back):,} held back" if changes.held_back else "")
    )
