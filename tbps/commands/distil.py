"""`tbps distil`"""

from argparse import Namespace

from tbps.aliases import Flags
from tbps.api.adapting import distil
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    distil(options.folder, options.out, **flags)
