"""`tbps train`"""

from argparse import Namespace
from typing import Any

from tbps.api.training import train
from tbps.utils.logs import start_logging


def run(options: Namespace, flags: dict[str, Any]) -> None:
    start_logging()
    train(**flags)
