"""One module for each command: flags in, text out."""

from argparse import Namespace
from collections.abc import Callable

from tbps.settings import Flags


def command_function(name: str) -> Callable[[Namespace, Flags], int | None]:
    """What runs this command. Only its own module is imported, since each needs other libraries."""
    run: Callable[[Namespace, Flags], int | None]
    match name:
        case "train":
            from tbps.cli.commands.train import run
        case "adapt":
            from tbps.cli.commands.adapt import run
        case "distil":
            from tbps.cli.commands.distil import run
        case "sweep":
            from tbps.cli.commands.sweep import run
        case "test":
            from tbps.cli.commands.test import run
        case "sample":
            from tbps.cli.commands.sample import run
        case "check":
            from tbps.cli.commands.check import run
        case "index":
            from tbps.cli.commands.index import run
        case "crop":
            from tbps.cli.commands.crop import run
        case "caption":
            from tbps.cli.commands.caption import run
        case "forget":
            from tbps.cli.commands.forget import run
        case "search":
            from tbps.cli.commands.search import run
        case "clip":
            from tbps.cli.commands.clip import run
        case "users":
            from tbps.cli.commands.users import run
        case "serve":
            from tbps.cli.commands.serve import run
        case "export":
            from tbps.cli.commands.export import run
        case _:
            from tbps.cli.commands.compare import run
    return run
