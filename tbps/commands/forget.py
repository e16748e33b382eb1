"""`tbps forget`"""

from argparse import Namespace
from typing import Any

from tbps.search.forgetting import forget


def run(options: Namespace, flags: dict[str, Any]) -> None:
    erased = forget(options.index, *options.targets)
    print(f"{options.index}: erased {erased.items:,} items, and the names of {erased.files:,} files.")
    print("Later updates will leave them out. The pictures and videos themselves have not been touched.")
