"""`tbps clip`"""

from argparse import Namespace
from pathlib import Path

from tbps.aliases import Flags
from tbps.errors import UserError
from tbps.gallery.clips import write_clip
from tbps.gallery.opening import open_store
from tbps.gallery.store import find_match


def run(options: Namespace, flags: Flags) -> None:
    if not (number := options.number.removeprefix("#")).isdecimal():
        raise UserError(
            f"{options.number!r} is not a match's number. Give one that `tbps search` printed, such as 412."
        )
    store = open_store(options.index)  # and no model
    write_clip(store, match := find_match(store, int(number)), Path(options.out))
    print(f"Wrote {options.out}, with the person who was seen {match.when()}.")
