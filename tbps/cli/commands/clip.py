"""`tbps clip`"""

from argparse import Namespace
from pathlib import Path

from tbps.search.clips import write_clip
from tbps.search.stores.opening import open_store
from tbps.search.stores.store import find_match
from tbps.settings import Flags
from tbps.utils.errors import UserError


def run(options: Namespace, flags: Flags) -> None:
    if not (number := options.number.removeprefix("#")).isdecimal():
        raise UserError(
            f"{options.number!r} is not a match's number. Give one that `tbps search` printed, such as 412."
        )
    store = open_store(options.index)  # and no model
    write_clip(store, match := find_match(store, int(number)), Path(options.out))
    print(f"Wrote {options.out}, with the person who was seen {match.when()}.")
