"""`tbps caption`"""

import shlex
import sys
from argparse import Namespace

from tbps.adaptation.captioning.api import caption
from tbps.settings import Flags
from tbps.utils.logs import is_first_process, start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    written = caption(options.folder, options.out, captioner=options.captioner, per_image=options.per_image, **flags)
    if not is_first_process():
        return
    for message in written.messages:
        print(message, file=sys.stderr)
    print(f"Wrote {written.captions:,} model-labelled captions of {written.images:,} images to {written.table}.")
    if written.dropped or written.undescribed:
        print(
            f"Dropped {written.dropped:,} answers that were empty, degenerate or repeated. "
            f"{written.undescribed:,} images have no caption, and are left out."
        )
    place = shlex.join(["--image_dir", options.folder, "--anno_dir", options.out])
    print(f"Read some of them, and then train with: tbps train --recipe pretrain {place} --validate_on DATA")
