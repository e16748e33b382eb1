"""The command line. It imports nothing heavy until the flags are known to be sound."""

import io
import os
import sys
from collections.abc import Collection, Sequence
from logging import INFO, WARNING
from pathlib import Path

from tbps.cli import models, search  # noqa: F401  importing each declares its commands
from tbps.cli.parser import COMMANDS, Parser, build_parser
from tbps.settings import load_named_plugins, method_recipe, read_recipe
from tbps.utils import (
    Interrupted,
    UserError,
    collect_garbage_rarely,
    is_lost_worker,
    is_out_of_memory,
    start_heartbeat,
    start_logging,
    without_password,
)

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


def run_as_process(command: Sequence[str] = ()) -> int:
    """Runs `main` in a process that does nothing else. `command` goes before the process's own arguments."""
    collect_garbage_rarely()
    start_heartbeat()
    return main([*command, *sys.argv[1:]])


def main(arguments: Sequence[str]) -> int:
    """Runs a command, and returns its exit status."""
    # Large tensors then sit on huge pages, which spares a CPU step most of its page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not end the command
        sys.stdout.reconfigure(errors="backslashreplace")
    own_flags: list[str] = []
    try:
        parser = _parser_for(arguments)
        name, options = parser.parse_command(arguments)
        own_flags = parser.flags_of(name)
        from tbps.utils.cache import tidy_cache  # --help does not wait for the libraries that the cache needs

        tidy_cache()
        log = COMMANDS[name].log
        start_logging(None, sys.stdout if log == "stdout" else sys.stderr, WARNING if log == "warnings" else INFO)
        return COMMANDS[name].run(**options) or 0
    except BrokenPipeError:  # as in `tbps search ... | head`
        return 141
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        return stop.exit_status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := _explain(error, own_flags)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 2


def _parser_for(arguments: Sequence[str]) -> Parser:
    """Builds the parser, once the plug-ins are loaded whose flags it has to know."""
    early = Parser(prog="tbps", add_help=False)
    early.add_argument("--plugin", action="append", default=[])
    early.add_argument("--recipe")
    early.add_argument("--method", default="nafs")
    found, others = early.parse_known_args(arguments)
    load_named_plugins(vars(found))
    recipe = read_recipe(found.recipe or method_recipe(found.method))
    match others:
        case ["sweep", file, *_] if Path(file).is_file():
            from tbps.training.sweep_plan import read_sweep

            for variant in read_sweep(Path(file), {}).variants.values():
                load_named_plugins(variant)
    return build_parser(every_flag="--help-all" in others, recipe=recipe)


def _explain(error: Exception, own_flags: Collection[str]) -> str | None:
    """Names the cause and the fix of an error that the user can mend. For a bug, it returns None."""

    def or_lower(flag: str) -> str:
        return f", or lower {flag}" if flag in own_flags else ""

    match error:
        case UserError():
            return str(error)
        case MemoryError() | RuntimeError() if is_out_of_memory(error):
            return f"Out of memory. Free some memory{or_lower('--batch_size')}."
        case RuntimeError() if is_lost_worker(error):
            return f"A worker was killed. Free some memory{or_lower('--num_workers')}."
        case ModuleNotFoundError() if error.name in HEAVY_PACKAGES:
            fix = "Use an ONNX export, or install all of tbps with `pip install .` in the clone"
            return f"This needs torch and more, but {error.name} is not installed. {fix}."
        case OSError():
            return f"{without_password(str(error))}. Check the path, its permissions and the free space."
    return None
