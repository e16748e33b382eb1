"""`tbps distil`"""

from argparse import Namespace

from tbps.adaptation.api import distil
from tbps.settings import Flags
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    distil(options.folder, options.out, **flags)
