"""`tbps index`"""

import sys
from argparse import Namespace
from datetime import datetime
from pathlib import Path
from typing import cast

from tbps.footage.clocks import Clocks
from tbps.search.indexing.adding import Changes
from tbps.search.indexing.indexer import Indexer
from tbps.search.stores.opening import shown_place
from tbps.settings import Flags
from tbps.settings.keywords import ModelKeywords
from tbps.settings.scopes import check_keywords
from tbps.utils.errors import UserError
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    check_keywords("index", flags)
    if options.watch and options.drop_missing:
        raise UserError("With --watch, --drop_missing would empty the index when a drive fails. Run it once without.")
    names = ("drop_missing", "new_model", "detect", "detector", "detection_threshold", "fps")
    indexer = Indexer(
        Path(options.folder),
        options.out,
        **{name: getattr(options, name) for name in names},
        clocks=Clocks.parse(options.time_zone, options.clock_offset),
        settings=cast(ModelKeywords, flags),
    )
    out = shown_place(options.out)
    if options.watch:
        indexer.watch(lambda changes: print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {out}: {_done(changes)}", flush=True))
    changes = indexer.update()
    for message in changes.messages():
        print(message, file=sys.stderr)
    if changes.encoded_again:
        print(f"{out}: {changes.encoded_again:,} images encoded again with the new model")
    print(f"{out}: {_done(changes)}")


def _done(changes: Changes) -> str:
    done = "images encoded" if changes.people is None else f"files scanned with {changes.people:,} people or tracks"
    return (
        f"{changes.encoded:,} {done}, {changes.unchanged:,} unchanged, {changes.dropped:,} dropped, "
        f"{len(changes.unreadable):,} unreadable"
        + (f", {len(changes.held_back):,} held back" if changes.held_back else "")
    )
