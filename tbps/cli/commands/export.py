"""`tbps export`"""

from argparse import Namespace

from tbps.inference.export.api import export_model
from tbps.settings import Flags
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: Flags) -> None:
    start_logging()
    folder = export_model(options.model, options.out, format=options.format, int8=options.int8, **flags)
    size = sum(file.stat().st_size for file in folder.iterdir())
    print(f"Wrote {folder} ({size / 1e6:,.1f} MB). Read its README.md, the model card, before you share it.")
