"""`tbps sweep`"""

import sys
from argparse import Namespace

from tbps.cli.commands.compare import show
from tbps.settings import Flags
from tbps.training.sweeps.sweeping import sweep
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> int:
    start_logging()
    outcome = sweep(options.file, options.out, **flags)
    if outcome.finished:
        print()
        show(outcome.compare(), "text")
    if outcome.elsewhere:
        print(f"Other processes are still at work on: {', '.join(outcome.elsewhere)}.")
    for name, cause in outcome.failed.items():
        print(f"{name} failed: {cause}", file=sys.stderr)
    return 1 if outcome.failed else 0
