"""`tbps compare`"""

import logging
import sys
from argparse import Namespace

from tbps.evaluation.reports.api import Comparison, compare
from tbps.settings import Flags
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging(console=sys.stderr, level=logging.WARNING)  # standard output is for the table
    more = {name: getattr(options, name, None) for name in ("baseline", "split", "plot")}
    show(compare(*options.runs, **more), options.format)


def show(rows: Comparison, style: str) -> None:
    """Prints the table, and for a reader what its numbers mean."""
    print(rows.format(style))
    if style in ("text", "markdown"):
        print('\nText to image, or where it says "by photo" image to image, in percent.')
        print("One run: [95% interval]. Several seeds: mean ± standard deviation.")
        if "difference" in rows[0]:
            print("Differences are paired, with a 95% interval over identities and seeds.")
            print("That needs three seeds and ten people. A difference without one says nothing about the methods.")
