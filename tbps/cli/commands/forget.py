"""`tbps forget`"""

from argparse import Namespace

from tbps.search.forget_api import forget
from tbps.search.stores.opening import shown_place
from tbps.settings import Flags


def run(options: Namespace, flags: Flags) -> None:
    erased = forget(options.index, *options.targets, before=options.before)
    index = shown_place(options.index)
    if not erased.files and not options.targets:
        print(f"{index}: nobody in it was seen before then. Later updates will leave out anyone who was.")
        return
    if not erased.files:
        print(f"{index}: all of that had been erased already, and nothing of it is left.")
        return
    names = ", ".join(map(repr, erased.files[:10])) + (" and more" if len(erased.files) > 10 else "")
    print(f"{index}: erased {erased.items:,} items, from {names}.")
    print("Later updates will leave them out. The pictures and videos themselves have not been touched.")
