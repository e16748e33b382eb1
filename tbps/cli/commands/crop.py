"""`tbps crop`"""

import sys
from argparse import Namespace

from tbps.footage.cropping import crop
from tbps.settings import Flags
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    names = ("per_track", "detector", "detection_threshold", "fps")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    written = crop(options.folder, options.out, **given, **flags)
    for message in written.messages:
        print(message, file=sys.stderr)
    print(f"Wrote {written.crops:,} crops of {written.people:,} people or tracks. Describe them in {written.table}.")
