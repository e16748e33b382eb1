"""The command line. It imports nothing heavy until the flags are known to be sound."""

import argparse
import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from tbps.adaptation.captioning.captioner import CAPTIONS_EACH, DEFAULT_CAPTIONER
from tbps.cli.commands import command_function
from tbps.settings import ABOUT, RECIPES, read_recipe, scopes
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.settings.recipes import method_recipe
from tbps.settings.registry import FIELDS, PLUGIN_SETTINGS
from tbps.settings.resolved import as_typed
from tbps.settings.scopes import CROPS_EACH, DEFAULT_DETECTOR, DEFAULT_FPS, NAFS_TRAINING_FLAGS
from tbps.training.sweeps.file import read_sweep
from tbps.utils.errors import Interrupted, UserError, did_you_mean, is_lost_worker, is_out_of_memory
from tbps.utils.process import collect_garbage_rarely, package_version

DATA_FLAGS = ("image_dir", "anno_dir", "columns")
REPEATABLE = ("plugin", "also_train_on")
# What these settings mean on the commands that use a model, and do not train one.
SCORING_HELP = {
    "model_path": "the model: a checkpoint, a run's folder for its best one, or an export's folder or hub id",
    "backbone": "in place of --model_path: a CLIP, SigLIP or open_clip hub id or folder, used untuned",
    "language_model": "the BERT that a checkpoint of NAFS was made with",
    "batch_size": "how many images or captions to encode at once",
    "checkpoint_dir": "the same as --model_path",
    "log_dir": "folder for test.log, and for the report",
    "gpus": "the GPU to use, such as 1",
}
SEARCH_HELP = SCORING_HELP | {
    "model_path": "an export of the index's model, to use in its place",
    "backbone": "the index's untuned backbone, if it has moved",
}
ADAPT_HELP = {
    "init_from": "the model to adapt: a checkpoint or a run's folder",
    "backbone": "in place of --init_from: an untuned model",
    "validate_on": "a data set with descriptions, to judge by in place of held-out tracks",
    "image_size": "height x width, if not that of --init_from",
}
DISTIL_HELP = {
    "init_from": "the teacher: a checkpoint or a run's folder",
    "backbone": "in place of --init_from: an untuned teacher",
    "validate_on": "a data set with descriptions, to score after each epoch",
    "image_size": "height x width of the small model's input",
}
EXPORT_HELP = SCORING_HELP | {
    "backbone": "in place of MODEL: a CLIP or SigLIP hub id or folder, to export untuned",
    "CMPM": "for NAFS: export only its global score",
}
# The search-only installation leaves these out.
HEAVY_PACKAGES = (
    "torch",
    "torchvision",
    "transformers",
    "safetensors",
    "matplotlib",
    "tabulate",
    "openpyxl",
    "pyarrow",
)


class _Store(argparse.Action):
    """As in argparse, the last value of a repeated flag counts. Here the user is told."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if (earlier := getattr(namespace, self.dest, values)) != values:
            hint = (
                " To train on both, use --also_train_on."
                if self.dest == "image_dir" and parser.prog == "tbps train"
                else ""
            )
            print(f"warning: {option_string} is given twice, so {earlier} is ignored.{hint}", file=sys.stderr)
        setattr(namespace, self.dest, values)


class _HelpAll(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        assert isinstance(parser, Parser)
        build_parser(every_flag=True, recipe=parser.recipe).parse_args(["train", "--help"])


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are `UserError`s, and that makes flags from declared settings."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.recipe: Mapping[str, object] = {}  # whose values the help shows as the defaults

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_settings(
        self,
        names: Iterable[str],
        *,
        hidden: bool = False,
        defaults: bool = False,
        texts: Mapping[str, str] | None = None,
    ) -> None:
        """Adds a flag for each setting. It stays out of the parsed namespace unless it is given."""
        groups: dict[str, argparse._ArgumentGroup] = {}
        for name in names:
            field, title = FIELDS[name], ABOUT[name].group
            if f"--{name}" in self._option_string_actions:
                raise UserError(f"A plug-in declares the setting {name!r}, but `{self.prog}` has that flag. Rename it.")
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            text = (texts or {}).get(name) or setting_help(name)
            default = self.recipe.get(name, field.default)
            if defaults and (name in self.recipe or (default and "default" not in text)):
                text += f" (default: {as_typed(name, default)})"
            options: dict[str, Any] = {"default": argparse.SUPPRESS, "dest": name}
            shown = argparse.SUPPRESS if hidden else text.replace("%", "%%")
            if field.annotation is bool:
                groups[title].add_argument(f"--{name}", action="store_true", help=shown, **options)
                opposite = f"the opposite of --{name}" if default and not hidden else argparse.SUPPRESS
                groups[title].add_argument(f"--no_{name}", action="store_false", help=opposite, **options)
            else:
                action: Any = "append" if name in REPEATABLE else _Store
                groups[title].add_argument(f"--{name}", action=action, metavar="X", help=shown, **options)

    def flags_of(self, command: str) -> list[str]:
        """Every flag that this command takes."""
        commands = next(action for action in self._actions if isinstance(action, argparse._SubParsersAction))
        return list(commands.choices[command]._option_string_actions)


def setting_help(name: str) -> str:
    """A setting's description, with the values that it may take."""
    field = FIELDS[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return ": ".join(filter(None, [field.description, ", ".join(str(choice) for choice in choices if choice != "")]))


def build_parser(*, every_flag: bool = False, recipe: Mapping[str, object] | None = None) -> Parser:
    """The parser of every command, with the flags of the plug-ins that have been loaded.

    `every_flag` makes the help of `train` list them all. It takes them all in any case. That help shows the defaults
    of the `recipe`.
    """
    parser = Parser(prog="tbps", description="Text-based person search.")
    parser.add_argument("--version", action="version", version=f"tbps {package_version('tbps')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str, **options: Any) -> Parser:
        added = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", **options)
        if name not in ("users", "clip"):
            hint = FIELDS["plugin"].description
            added.add_argument("--plugin", action="append", default=argparse.SUPPRESS, metavar="FILE.py", help=hint)
        return added

    epilog = f"Recipes: {', '.join(RECIPES)}. A flag --X that takes no value is turned off by --no_X."
    train = command("train", "train a model", usage="tbps train [--recipe NAME] [flags]", epilog=epilog)
    train.recipe = recipe or {}
    train.add_argument("--dry_run", action="store_true", help="take a few steps, and estimate time, memory and disk")
    training_flags = [name for name in ABOUT if ABOUT[name].flag and name != "plugin"]
    train.add_argument("--help-all", action=_HelpAll, nargs=0, help="show this help with every flag, and exit")
    shown = [name for name in training_flags if every_flag or ABOUT[name].common or name in PLUGIN_SETTINGS]
    train.add_settings(shown, defaults=True)
    train.add_settings([name for name in training_flags if name not in shown], hidden=True)

    sweep = command(
        "sweep",
        "train and test each variant with each seed",
        epilog="It also takes the flags of `tbps train`, which override the file's [settings].",
    )
    sweep.add_argument("file", metavar="FILE.toml", help="the recipe, the seeds, and the variants or a grid")
    sweep.add_argument("--out", required=True, metavar="DIR", help="each run goes into DIR/<variant>/seed_N")
    sweep.add_settings(training_flags, hidden=True)

    test = command("test", "score a model on a split", usage="tbps test --model_path M --image_dir D [flags]")
    test.add_argument("--split", choices=("val", "test"), default="test", help="default: test")
    test.add_argument("--epoch_start", type=int, metavar="N", help="score each <epoch>.pth.tar of a folder from N on")
    test.add_argument("--json", metavar="FILE", help="write the result; `compare` reads those in a run's folder")
    test.add_argument("--save_scores", metavar="FILE.npy", help="write the plain scores, captions by images")
    test.add_argument(
        "--report", nargs="?", const="", metavar="FILE", help="write a report (default: in the run's folder)"
    )
    test.add_argument("--scores", metavar="FILE.npy", help="score this matrix of captions by images, and not a model")
    test.add_settings((*scopes.SCORING, *scopes.TEST_DATA, *sorted(PLUGIN_SETTINGS)), texts=SCORING_HELP)
    test.add_settings((*scopes.NAFS_SHAPE, *NAFS_TRAINING_FLAGS), hidden=True)

    sample = command("sample", "write a generated data set in CUHK-PEDES's layout")
    sample.add_argument("folder", metavar="DIR")
    sample.add_argument("--identities", type=int, metavar="N", help="how many people to draw (default: 300)")

    check = command("check", "audit a data set, and change nothing")
    check.add_argument("--json", nargs="?", const="-", metavar="FILE", help="the findings as JSON, printed or in FILE")
    check.add_settings((*DATA_FLAGS, "recipe", "backbone", "language_model", "max_length"))

    index = command("index", "encode person crops, or the people in pictures and videos, for searching")
    index.add_argument("folder", metavar="FOLDER", help="a folder, or one file")
    index.add_argument("--out", required=True, metavar="INDEX", help="a folder or a postgresql:// URL; made or updated")
    index.add_argument("--drop_missing", action="store_true", help="go on even if most indexed images are gone")
    index.add_argument("--detect", action="store_true", help="the files are whole frames and videos: find the people")
    index.add_argument("--watch", action="store_true", help="keep running, and take new and growing files as they come")
    index.add_argument("--new_model", action="store_true", help="encode the whole index again with another model")
    index.add_argument(
        "--time_zone",
        action="append",
        metavar="[CAMERA=]ZONE",
        help="the zone of the cameras' clocks, such as Europe/Berlin, or of one camera's folder; may be repeated",
    )
    index.add_argument(
        "--clock_offset",
        action="append",
        metavar="[CAMERA=]SECONDS",
        help="seconds to add to the cameras' times, or to one camera's; may be repeated",
    )
    index.add_settings((*scopes.SCORING, *sorted(PLUGIN_SETTINGS)), texts=SCORING_HELP)

    crop = command("crop", "write the people in pictures and videos as a data set, ready for captions")
    crop.add_argument("folder", metavar="FOLDER", help="a folder, or one file")
    crop.add_argument("--out", required=True, metavar="DIR", help="a new folder, or that of an interrupted run")
    crop.add_argument("--per_track", type=int, metavar="N", help=f"crops of each track (default: {CROPS_EACH})")
    crop.add_settings(scopes.MACHINE, texts=SCORING_HELP)

    caption = command("caption", "let a model describe crops, for training")
    caption.add_argument("folder", metavar="FOLDER", help="a folder of person crops, such as `tbps crop` writes")
    caption.add_argument("--out", required=True, metavar="FILE", help="a new .jsonl, .json, .csv or .parquet file")
    caption.add_argument(
        "--captioner",
        default=DEFAULT_CAPTIONER,
        metavar="ID",
        help="an image-to-text model; or a CLIP or SigLIP model or a run, to compose captions from attributes "
        f"(default: {DEFAULT_CAPTIONER})",
    )
    caption.add_argument(
        "--per_image",
        type=int,
        default=CAPTIONS_EACH,
        metavar="N",
        help=f"captions to ask for (default: {CAPTIONS_EACH})",
    )
    caption.add_settings(
        scopes.CAPTION,
        texts=SCORING_HELP | {"batch_size": "how many images to describe at once", "seed": "seed of the wording"},
    )

    adapt = command("adapt", "make a model better on your own cameras, with no labels")
    adapt.recipe = read_recipe("adapt")
    adapt.add_argument("folder", metavar="FOLDER", help="a folder of crops, or with --detect of footage")
    adapt.add_argument("--out", required=True, metavar="DIR", help="a new folder, or that of an interrupted run")
    adapt.add_argument("--detect", action="store_true", help="the files are whole frames and videos: find the people")
    adapt.add_argument("--track_folders", action="store_true", help="the crops lie in folders CAMERA/TRACK")
    adapt.add_argument(
        "--per_track", type=int, default=CROPS_EACH, metavar="N", help=f"crops of each track (default: {CROPS_EACH})"
    )
    adapt.add_argument("--captioner", metavar="ID", help="a model that describes the tracks, as in `tbps caption`")
    adapt.add_settings(scopes.ADAPT, defaults=True, texts=ADAPT_HELP)

    distil = command("distil", "make a model several times as quick, from crops with no labels")
    distil.recipe = read_recipe("small")
    distil.add_argument("folder", metavar="FOLDER", help="a folder of crops, such as `tbps crop` writes")
    distil.add_argument("--out", required=True, metavar="DIR", help="a new folder, or that of an interrupted run")
    distil.add_settings(scopes.DISTIL, defaults=True, texts=DISTIL_HELP)

    test.add_argument("--detect", action="store_true", help="the images are whole frames, annotated with boxes")
    for user in (index, crop, test, adapt):
        user.add_argument(
            "--detector", metavar="ID", help=f"an ONNX file, a hub id or a folder (default: {DEFAULT_DETECTOR})"
        )
    for user in (index, crop, test):
        user.add_argument(
            "--detection_threshold",
            type=float,
            metavar="X",
            help="the least confidence of a detection (default: 0.3 for ONNX, 0.9 for DETR and YOLOS, else 0.5)",
        )
    for user in (index, crop):
        user.add_argument(
            "--fps", type=float, metavar="X", help=f"frames to look at a second (default: {DEFAULT_FPS:g})"
        )

    forget = command("forget", "erase someone from an index for good")
    forget.add_argument("index", metavar="INDEX")
    forget.add_argument("targets", nargs="*", metavar="NUMBER_OR_PATH", help="a match's number, a file or a folder")
    forget.add_argument(
        "--before", metavar="TIME", help="erase everyone who was seen before a time, or longer ago than 30d or 48h"
    )

    search = command("search", "find the people who match a sentence or an example")
    serve = command("serve", "search from a web page")
    for user in (search, serve):
        user.add_argument("index", metavar="INDEX")
        user.add_argument(
            "--shortlist",
            type=int,
            metavar="N",
            help="images that get a second stage (default: 20 for a cross-encoder, 2000 for NAFS's local score)",
        )
        user.add_settings(
            ("model_path", "backbone", "tokenizer", "look_alikes", "check_outfits", "device", "gpus"), texts=SEARCH_HELP
        )
    search.add_argument("text", nargs="?", help="a sentence that describes the person")
    search.add_argument("--queries", metavar="FILE", help="search for each line of this file")
    search.add_argument("--top_k", type=int, default=10, metavar="K", help="how many to list (default: 10)")
    search.add_argument("--like", action="append", metavar="PHOTO_OR_NUMBER", help="an example; may be repeated")
    search.add_argument("--unlike", action="append", metavar="NUMBER", help="a wrong match; may be repeated")
    search.add_argument("--within", metavar="SUBPATH", help="only this subfolder, such as a camera's, or this file")
    search.add_argument("--after", metavar="TIME", help='only from this time on, such as "2026-03-01 14:00"')
    search.add_argument("--before", metavar="TIME", help="only before this time")
    search.add_argument("--every_sighting", action="store_true", help="list each encoded sighting of a track")
    search.add_argument("--json", action="store_true", help="print the matches as a JSON list")
    search.add_argument("--csv", metavar="FILE", help="save the matches as a table")
    search.add_argument("--sheet", metavar="FILE.png", help="save the matches as a contact sheet")
    search.add_argument("--order", choices=("score", "time"), default="score", help="of the list (default: score)")
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1; any other needs --users")
    serve.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes any free one")
    serve.add_argument("--users", metavar="FILE", help="ask for a login, by this file of `tbps users`")
    serve.add_argument("--audit_log", metavar="FILE", help="who asked for what (default: audit.jsonl beside --users)")

    users = command("users", "say who may log in to the page")
    users.add_argument("file", metavar="FILE", help="made if it is not there")
    users.add_argument("action", choices=("add", "remove"), help="add asks for a password, and also changes one")
    users.add_argument("name", metavar="NAME")

    clip = command("clip", "cut a match out of its video, with its box drawn")
    clip.add_argument("index", metavar="INDEX")
    clip.add_argument("number", metavar="NUMBER", help="the match's number")
    clip.add_argument("--out", required=True, metavar="FILE.mp4", help="a new file")

    export = command("export", "write a model in a form to hand on, with its model card")
    export.add_argument("model", nargs="?", metavar="MODEL", help="a checkpoint, a run's folder or a bundle")
    export.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    export.add_argument(
        "--format", choices=("bundle", "transformers", "onnx"), default="bundle", help="default: bundle"
    )
    export.add_argument("--int8", action="store_true", help="with onnx: smaller, and faster on a CPU")
    export.add_settings(
        ("backbone", "language_model", "tokenizer", "image_size", "image_positions", "flip_test", "CMPM"),
        texts=EXPORT_HELP,
    )

    compare = command("compare", "one table of several runs")
    compare.add_argument("runs", nargs="+", metavar="RUN", help="a run's log folder, or a folder with runs below it")
    compare.add_argument("--format", choices=("text", "markdown", "csv", "latex", "json"), default="text")
    compare.add_argument(
        "--baseline", metavar="NAME", help="add each row's paired difference from the row of this name"
    )
    compare.add_argument("--split", choices=("val", "test"), help="only the rows of this split")
    compare.add_argument("--plot", metavar="FILE.png", help="draw the runs' curves together; also .pdf or .svg")
    return parser


def _read_early(arguments: Sequence[str] | None) -> dict[str, object]:
    """Plug-ins bring flags of their own, so they are loaded before the other flags are parsed. Gives the recipe."""
    early = Parser(prog="tbps", add_help=False)
    early.add_argument("--plugin", action="append", default=[])
    early.add_argument("--recipe")
    early.add_argument("--method", default="nafs")
    found, others = early.parse_known_args(arguments)
    load_plugins(plugin_names(found.plugin))
    recipe = read_recipe(name) if (name := found.recipe or method_recipe(found.method)) else {}
    if others[:1] == ["sweep"] and others[1:2] and Path(others[1]).is_file():
        for variant in read_sweep(Path(others[1]), {}).variants.values():
            load_plugins(variant.get("plugin", []))
    return recipe


def run_as_process(command: Sequence[str] = ()) -> int:
    """`main`, for a process that does nothing else. `command` goes before the process's own arguments."""
    collect_garbage_rarely()
    return main([*command, *sys.argv[1:]])


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    # Large tensors then sit on huge pages, which spares a CPU step most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    taken: list[str] = []
    try:
        parser = build_parser(recipe=_read_early(arguments))
        options, unknown = parser.parse_known_args(arguments)
        taken = parser.flags_of(options.command)
        # argparse gives up on an optional positional once a flag has come before it.
        optional = {"search": "text", "export": "model"}.get(options.command)
        if (
            optional
            and getattr(options, optional) is None
            and unknown
            and (unknown[0] == "--" or unknown[0][:2] != "--")
        ):
            setattr(options, optional, (unknown := unknown[1:] if unknown[0] == "--" else unknown).pop(0))
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], taken)
            raise UserError(f"`tbps {options.command}` does not take {unknown[0]}.{hint} See its --help.")

        from tbps.utils.cache import tidy_cache  # --help should not wait for its libraries

        tidy_cache()
        flags = {name: value for name, value in vars(options).items() if name in ABOUT}
        return command_function(options.command)(options, flags) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error) and not is_lost_worker(error):
            raise
        cause, flag = (
            ("Out of memory", "--batch_size") if is_out_of_memory(error) else ("A worker was killed", "--num_workers")
        )
        print(f"error: {cause}. Free some memory{f', or lower {flag}' if flag in taken else ''}.", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if error.name not in HEAVY_PACKAGES:
            raise
        fix = "Use an ONNX export, or install all of tbps with `pip install .` in the clone"
        print(f"error: This needs torch and more, but {error.name} is not installed. {fix}.", file=sys.stderr)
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
