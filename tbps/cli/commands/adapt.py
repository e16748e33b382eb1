"""`tbps adapt`"""

from argparse import Namespace

from tbps.adaptation.api import adapt
from tbps.settings import Flags
from tbps.utils.logs import is_first_process, start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    names = ("detect", "detector", "track_folders", "per_track", "captioner")
    outcome = adapt(options.folder, options.out, **{name: getattr(options, name) for name in names}, **flags)
    if is_first_process():
        print(outcome)
