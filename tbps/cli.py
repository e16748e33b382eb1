"""The command line. It imports nothing heavy until the flags are known to be sound."""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any, Literal, NoReturn, get_args, get_origin

from tbps.errors import Interrupted, UserError, did_you_mean
from tbps.settings import ABOUT, RECIPES, read_recipe
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.settings.registry import FIELDS, PLUGIN_SETTINGS
from tbps.settings.resolved import NAFS_TRAINING_FLAGS, as_typed

SCORING_FLAGS = (
    "model_path",
    "backbone",
    "language_model",
    "image_size",
    "batch_size",
    "precision",
    "flip_test",
    "gpus",
    "device",
    "num_workers",
    "focal_type",
    "lambda_softmax",
    "shortlist",
    "CMPM",
    "CMPC",
    "CONT",
)
TEST_FLAGS = (*SCORING_FLAGS, "image_dir", "anno_dir", "checkpoint_dir", "log_dir", "reranking", "rerank_weight")
NAFS_SHAPE_FLAGS = ("feature_size", "part2", "part3")  # `test` checks them against the checkpoint
DATA_FLAGS = ("image_dir", "anno_dir")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are `UserError`s, and that makes flags from declared settings."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_settings(self, names: Iterable[str], *, hidden: bool = False, defaults: bool = False) -> None:
        """Adds a flag for each setting. It stays out of the parsed namespace unless it is given."""
        groups: dict[str, Any] = {}
        for name in names:
            field, title = FIELDS[name], ABOUT[name].group
            if f"--{name}" in self._option_string_actions:
                raise UserError(f"A plug-in declares the setting {name!r}, but `{self.prog}` has that flag. Rename it.")
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            text = setting_help(name)
            if defaults and field.default and "default" not in text:
                text += f" (default: {as_typed(name, field.default)})"
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "dest": name}
            shown = argparse.SUPPRESS if hidden else text.replace("%", "%%")
            if field.annotation is bool:
                groups[title].add_argument(f"--{name}", action="store_true", help=shown, **options)
                opposite = f"the opposite of --{name}" if field.default and not hidden else argparse.SUPPRESS
                groups[title].add_argument(f"--no_{name}", action="store_false", help=opposite, **options)
            else:
                groups[title].add_argument(f"--{name}", metavar="X", help=shown, **options)


def setting_help(name: str) -> str:
    """A setting's description, with the values that it may take."""
    field = FIELDS[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return ": ".join(filter(None, [field.description, ", ".join(str(choice) for choice in choices if choice != "")]))


def build_parser() -> Parser:
    """The parser of every command, with the flags of the plug-ins that have been loaded."""
    parser = Parser(prog="tbps", description="Text-based person search.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, **options: Any) -> Any:
        added = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", **options)
        described = FIELDS["plugin"].description
        added.add_argument("--plugin", action="append", default=argparse.SUPPRESS, metavar="FILE.py", help=described)
        return added

    epilog = f"Recipes: {', '.join(RECIPES)}. A flag --X that takes no value is turned off by --no_X."
    train = command("train", "train a model", usage="tbps train [--recipe NAME] [flags]", epilog=epilog)
    train.add_settings((name for name in ABOUT if ABOUT[name].flag and name != "plugin"), defaults=True)

    test = command("test", "score a model on a split", usage="tbps test --model_path M --image_dir D [flags]")
    test.add_argument("--split", choices=("val", "test"), default="test", help="default: test")
    test.add_argument("--epoch_start", type=int, metavar="N", help="score each <epoch>.pth.tar of a folder from N on")
    test.add_argument("--json", metavar="FILE", help="write the result; `compare` reads those in a run's folder")
    test.add_argument("--save_scores", metavar="FILE.npy", help="write the plain scores, captions by images")
    test.add_argument("--report", nargs="?", const="", metavar="FILE", help="write report.html (default: in the run)")
    test.add_settings((*TEST_FLAGS, *sorted(PLUGIN_SETTINGS)))
    test.add_settings((*NAFS_SHAPE_FLAGS, *NAFS_TRAINING_FLAGS), hidden=True)

    sample = command("sample", "write a generated data set in CUHK-PEDES's layout")
    sample.add_argument("folder", metavar="DIR")
    sample.add_argument("--identities", type=int, metavar="N", help="how many people to draw (default: 300)")

    check = command("check", "audit a data set, and change nothing")
    check.add_argument("--json", nargs="?", const="-", metavar="FILE", help="the findings as JSON, printed or in FILE")
    check.add_settings((*DATA_FLAGS, "recipe", "backbone", "language_model", "max_length"))

    index = command("index", "encode a folder of person crops for searching")
    index.add_argument("folder", metavar="FOLDER")
    index.add_argument("--out", required=True, metavar="INDEX", help="the index's folder; made or brought up to date")
    index.add_settings((*SCORING_FLAGS, *sorted(PLUGIN_SETTINGS)))

    search = command("search", "find the images that match a sentence")
    serve = command("serve", "search from a web page")
    for user in (search, serve):
        user.add_argument("index", metavar="INDEX")
        user.add_argument(
            "--shortlist",
            type=int,
            metavar="N",
            help="images that get a second stage, such as NAFS's local score (default: 2000)",
        )
        user.add_settings(("model_path", "backbone", "device", "gpus"))
    search.add_argument("text")
    search.add_argument("--top_k", type=int, default=10, metavar="K", help="how many to list (default: 10)")
    search.add_argument("--json", action="store_true", help="print a JSON list of path and score")
    search.add_argument("--sheet", metavar="FILE.png", help="save the matches as a contact sheet")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine alone")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")

    compare = command("compare", "one table of several runs")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a run's log folder")
    compare.add_argument("--format", choices=("text", "markdown", "csv"), default="text")
    return parser


def _load_plugins(arguments: Sequence[str] | None) -> None:
    """Plug-ins bring flags of their own, so they are loaded before the other flags are parsed."""
    early = Parser(prog="tbps", add_help=False)
    early.add_argument("--plugin", action="append", default=[])
    early.add_argument("--recipe")
    found, _ = early.parse_known_args(arguments)
    load_plugins(plugin_names(found.plugin))
    if found.recipe:
        read_recipe(found.recipe)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    # Large tensors then sit on huge pages, which spares a CPU step most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _load_plugins(arguments)
        options, unknown = build_parser().parse_known_args(arguments)
        if unknown:
            hint = did_you_mean(unknown[0], (f"--{name}" for name in ABOUT if f"--{name}" != unknown[0]))
            raise UserError(f"`tbps {options.command}` does not take {unknown[0]}.{hint} See its --help.")
        flags = {name: value for name, value in vars(options).items() if name in ABOUT}
        return import_module(f"tbps.commands.{options.command}").run(options, flags) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `tbps search ... | head`
        return 141
    except OSError as error:
        print(f"error: {error}. Check the path, its permissions and the free space.", file=sys.stderr)
        return 2
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
