"""`tbps forget`"""

from argparse import Namespace
from typing import Any

from tbps.search.forgetting import forget


def run(options: Namespace, flags: dict[str, Any]) -> None:
    erased = forget(options.index, *options.targets)
    names = ", ".join(map(repr, erased.files[:10])) + (" and more" if len(erased.files) > 10 else "")
    print(f"{options.index}: erased {erased.items:,} items, from {names}.")
    print("Later updates will leave them out. The pictures and videos themselves have not been touched.")
