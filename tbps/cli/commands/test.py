"""`tbps test`"""

from argparse import Namespace

from tbps.evaluation.api import test
from tbps.settings import Flags
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    test(
        split=options.split,
        scores=getattr(options, "scores", None),
        epoch_start=options.epoch_start,
        json=options.json,
        save_scores=options.save_scores,
        report=True if options.report == "" else options.report,
        **{name: getattr(options, name) for name in ("detect", "detector", "detection_threshold") if name in options},
        **flags,
    )
