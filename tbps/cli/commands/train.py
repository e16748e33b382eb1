"""`tbps train`"""

from argparse import Namespace

from tbps.settings import Flags
from tbps.training.api import train
from tbps.utils.logs import is_first_process, start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    if not getattr(options, "dry_run", False):
        train(**flags)
    elif (plan := train(**flags, dry_run=True)) and is_first_process():
        print(f"\n{plan}")
