"""An earlier import path, kept for programs that use it."""

from tbps.commands.test import run as test

__all__ = ["test"]
