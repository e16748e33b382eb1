"""One module for each command: flags in, text out."""

from argparse import Namespace
from collections.abc import Callable

from tbps.aliases import Flags


def command_function(name: str) -> Callable[[Namespace, Flags], int | None]:
    """What runs this command. Only its own module is imported, since each needs other libraries."""
    run: Callable[[Namespace, Flags], int | None]
    match name:
        case "train":
            from tbps.commands.train import run
        case "adapt":
            from tbps.commands.adapt import run
        case "distil":
            from tbps.commands.distil import run
        case "sweep":
            from tbps.commands.sweep import run
        case "test":
            from tbps.commands.test import run
        case "sample":
            from tbps.commands.sample import run
        case "check":
            from tbps.commands.check import run
        case "index":
            from tbps.commands.index import run
        case "crop":
            from tbps.commands.crop import run
        case "caption":
            from tbps.commands.caption import run
        case "forget":
            from tbps.commands.forget import run
        case "search":
            from tbps.commands.search import run
        case "clip":
            from tbps.commands.clip import run
        case "users":
            from tbps.commands.users import run
        case "serve":
            from tbps.commands.serve import run
        case "export":
            from tbps.commands.export import run
        case _:
            from tbps.commands.compare import run
    return run
