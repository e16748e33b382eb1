"""An earlier import path, kept for programs that use it."""

from tbps.api.session import run_training
from tbps.api.training import training_settings as inherit
from tbps.settings import Settings
from tbps.utils.logs import start_logging

__all__ = ["LANDMARKS", "inherit", "train"]

LANDMARKS = 256  # how many of `Annotations.landmarks` a checkpoint of format 1 holds


def train(settings: Settings) -> None:
    """Trains as the command does, with the log on the console."""
    start_logging()
    run_training(settings)
