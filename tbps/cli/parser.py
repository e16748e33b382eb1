"""How a command is declared, and the argument parser that is built from the declarations."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from tbps.settings import ABOUT, FIELDS, Flags, as_typed, read_recipe
from tbps.utils import UserError, did_you_mean, package_version, without_password

Arguments = Callable[["Parser"], object]  # adds one argument, or several, to a command's parser
Handler = Callable[..., int | None]  # takes each argument as a keyword, and may return an exit status
# Where the log goes. With "warnings", only those and the progress go to stderr. Both leave stdout to the result.
Log = Literal["stdout", "stderr", "warnings"]

REPEATABLE = ("plugin", "also_train_on")


class Command(NamedTuple):
    """One of the commands of `tbps`."""

    run: Handler
    summary: str
    arguments: Sequence[Arguments]
    log: Log
    texts: Mapping[str, Any]  # argparse's `usage` and `epilog`


COMMANDS: dict[str, Command] = {}


def command(
    summary: str, *arguments: Arguments, plugins: bool = True, log: Log = "stdout", **texts: str
) -> Callable[[Handler], Handler]:
    """Declares a function as the command of the same name. With `plugins`, it also takes --plugin."""
    if plugins:
        plugin = argument("--plugin", "FILE.py", setting_help("plugin"), action="append", default=argparse.SUPPRESS)
        arguments = (plugin, *arguments)

    def declare(run: Handler) -> Handler:
        COMMANDS[run.__name__] = Command(run, summary, arguments, log, texts)
        return run

    return declare


def argument(name: str, metavar: str | None = None, help: str = "", **options: Any) -> Arguments:
    """Declares a positional argument, or a flag that takes a value. The `options` are argparse's."""
    if options.get("default") not in (None, [], argparse.SUPPRESS):
        help = f"{help} (default: %(default)s)" if help else "default: %(default)s"
    return lambda parser: parser.add_argument(name, metavar=metavar, help=help, **options)


def repeatable(name: str, metavar: str, help: str) -> Arguments:
    """Declares a flag that gives a list of all its values."""
    return argument(name, metavar, f"{help}; may be repeated", action="append", default=[])


def switch(name: str, help: str) -> Arguments:
    """Declares a flag that takes no value."""
    return lambda parser: parser.add_argument(name, action="store_true", help=help)


def setting_flags(names: Iterable[str], texts: Mapping[str, str] = {}, *, recipe: str = "") -> Arguments:
    """Declares a flag for each of these settings. The help shows the values of a `recipe` as the defaults."""
    return lambda parser: parser.add_settings(names, texts, read_recipe(recipe) if recipe else None)


def setting_help(name: str) -> str:
    """Returns a setting's description, with the values that it may take."""
    field = FIELDS[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    listed = ", ".join(str(choice) for choice in choices if choice != "")
    return ": ".join(filter(None, [field.description, listed]))


class _StoreLast(argparse.Action):
    """As in argparse, the last value of a repeated flag counts. Here the user is told."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, flag: str | None = None
    ) -> None:
        if (earlier := getattr(namespace, self.dest, values)) != values:
            is_second_set = self.dest == "image_dir" and parser.prog == "tbps train"
            hint = " To train on both, use --also_train_on." if is_second_set else ""
            print(without_password(f"warning: {flag} is given twice, so {earlier} is ignored.{hint}"), file=sys.stderr)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are `UserError`s, and that makes flags from declared settings."""

    def __init__(self, *, every_flag: bool = False, recipe: Flags | None = None, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.every_flag = every_flag  # both are as in `build_parser`
        self.recipe = recipe or {}
        self.commands: dict[str, Parser] = {}

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_settings(
        self, names: Iterable[str], texts: Mapping[str, str] = {}, defaults: Flags | None = None, hidden: bool = False
    ) -> None:
        """Adds a flag for each setting. It stays out of the parsed namespace unless it is given.

        `texts` replace the settings' own descriptions. With `defaults`, a recipe's values, the help shows each default.
        """
        groups: dict[str, argparse._ArgumentGroup] = {}
        for name in names:
            if f"--{name}" in self._option_string_actions:
                raise UserError(f"A plug-in declares the setting {name!r}, but `{self.prog}` has that flag. Rename it.")
            title = ABOUT[name].group
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            text = texts.get(name) or setting_help(name)
            default = (defaults or {}).get(name, FIELDS[name].default)
            if defaults is not None and (name in defaults or (default and "default" not in text)):
                text += f" (default: {as_typed(name, default)})"
            shown = argparse.SUPPRESS if hidden else text.replace("%", "%%")
            add = partial(groups[title].add_argument, dest=name, default=argparse.SUPPRESS)
            if FIELDS[name].annotation is bool:
                opposite = f"the opposite of --{name}" if default and not hidden else argparse.SUPPRESS
                add(f"--{name}", action="store_true", help=shown)
                add(f"--no_{name}", action="store_false", help=opposite)
            else:
                add(f"--{name}", action="append" if name in REPEATABLE else _StoreLast, metavar="X", help=shown)

    def flags_of(self, command: str) -> list[str]:
        """Lists every flag that this command takes."""
        return list(self.commands[command]._option_string_actions)

    def parse_command(self, arguments: Sequence[str]) -> tuple[str, dict[str, object]]:
        """Returns the command's name and its arguments, or refuses the first one that it does not take."""
        if not arguments or arguments[0] not in self.commands:
            self.parse_args(arguments[:1])  # prints the help or the version, or refuses
        name, *rest = arguments
        namespace, unknown = self.commands[name].parse_known_intermixed_args(rest)
        if unknown:
            hint = did_you_mean(unknown[0].partition("=")[0], self.flags_of(name))
            table = ", or the table of IRRA's flags in docs/coming-from.md" if name in ("train", "test") else ""
            raise UserError(f"`tbps {name}` does not take {unknown[0]}.{hint} See its --help{table}.")
        return name, vars(namespace)


def build_parser(*, every_flag: bool = False, recipe: Flags | None = None) -> Parser:
    """Builds the parser of every command, with the flags of the plug-ins that have been loaded.

    `every_flag` makes the help of `train` list them all. It takes them all in any case. That help shows the defaults
    of the `recipe`.
    """
    parser = Parser(prog="tbps", description="Text-based person search.")
    parser.add_argument("--version", action="version", version=f"tbps {package_version('tbps')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, declared in COMMANDS.items():
        parser.commands[name] = subparsers.add_parser(
            name,
            help=declared.summary,
            description=f"{declared.summary[0].upper()}{declared.summary[1:]}.",
            every_flag=every_flag,
            recipe=recipe,
            **declared.texts,
        )
        for add in declared.arguments:
            add(parser.commands[name])
    return parser
