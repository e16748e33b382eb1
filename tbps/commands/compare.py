"""`tbps compare`"""

from argparse import Namespace
from pathlib import Path
from typing import Any

from tbps.reports.compare import comparison, read_run, render


def run(options: Namespace, flags: dict[str, Any]) -> None:
    print(render(comparison([read_run(Path(folder)) for folder in options.runs]), options.format))
    if options.format != "csv":
        print("\nText to image, in percent. One run: [95% interval]. Several seeds: mean ± standard deviation.")
