"""`tbps index`"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps.settings import overlay, validate
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: dict[str, Any]) -> None:
    validate(overlay({}, flags))

    from tbps.api.loading import load_model
    from tbps.search.indexing import check_folders, describe_passed_over, update_index

    folder, out = Path(options.folder), Path(options.out)
    check_folders(folder, out)
    start_logging()
    changes = update_index(folder, out, load_model(**flags), drop_missing=getattr(options, "drop_missing", False))
    for message in filter(None, [*changes.unreadable, describe_passed_over(changes)]):
        print(message, file=sys.stderr)
    print(
        f"{out}: {changes.encoded:,} images encoded, {changes.unchanged:,} unchanged, {changes.dropped:,} dropped, "
        f"{len(changes.unreadable):,} unreadable"
    )
