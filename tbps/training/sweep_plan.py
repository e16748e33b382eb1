"""Reads a sweep's file, lists its runs, and checks all of them before the first one trains.

`--help` imports this module, so whatever needs PyTorch is imported only where it is used.
"""

import itertools
import json
import math
import os
import re
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tbps.models.run_folder import BEST, ERROR, METRICS, SETTINGS, read_metrics, read_record, read_settings
from tbps.settings import (
    RECIPES,
    Flags,
    Settings,
    as_typed,
    changed_settings,
    overlay,
    plugin_names,
    read_recipe,
    read_toml,
    resumed_settings,
)
from tbps.settings.scopes import TEST, check_keywords
from tbps.training.api import train, training_settings
from tbps.utils import (
    Interrupted,
    UserError,
    check_format,
    did_you_mean,
    digest,
    file_digest,
    limits,
    log,
    read_json,
    write_text,
)

RESULT = Path("test.json")
TEST_OPTIONS = Path(".test_options")  # what the sweep asked of that result
STARTING_WEIGHTS = Path(".starting_weights")  # holds a `SweepRun.origin`, as it was when the run began

START_AGAIN = "Delete that run, rename the variant, or change --out."
FORMAT_VERSION = 1
KEYS = ("format_version", "recipe", "plugin", "seeds", "settings", "variants", "grid", "test")
SET_BY_THE_SWEEP = ("seed", "checkpoint_dir", "log_dir", "nsave", "resume", "overwrite")
STARTS = ("init_from", "model_path")
WEIGHT_SETTINGS = (*STARTS, "backbone", "language_model")
WEIGHT_FILES = (BEST.as_posix(), "best*", "*.safetensors", "*.bin")  # the first of these in a folder stands for it
FOLDER_NAME = re.compile(r'[^\x00-\x1f/\\:*?"<>|.][^\x00-\x1f/\\:*?"<>|]{0,199}')


@dataclass(frozen=True)
class Sweep:
    """What a sweep's file asks for."""

    variants: dict[str, Flags]  # each one's flags, all of them
    seeds: list[int]
    test: Flags  # keywords for `Run.test`


def read_sweep(path: Path, flags: Flags) -> Sweep:
    """Reads a sweep's file. `flags` override its `[settings]`, and a variant's own values override both."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give a sweep's TOML file.")
    if not (content := read_toml(path)):
        raise UserError(f"{path} is empty. Write a recipe into it, and the variants or a grid.")
    check_format(path, content.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if unknown := [key for key in content if key not in KEYS]:
        hint = did_you_mean(unknown[0], KEYS) or " A setting goes below [settings]."
        raise UserError(f"{path} has the unknown key {unknown[0]!r}.{hint}")
    tables = {key: content.get(key, {}) for key in ("settings", "variants", "grid", "test")}
    for key, table in tables.items():
        if not isinstance(table, dict):
            raise UserError(f"In {path}, {key} must be a table. Write [{key}] on a line of its own.")

    seeds = content.get("seeds", [0, 1, 2])
    if not isinstance(seeds, list) or set(map(type, seeds)) != {int} or len(set(seeds)) < len(seeds):
        raise UserError(f"In {path}, seeds must be a list of different whole numbers, such as [0, 1, 2].")

    shared = _beside(path, {key: content[key] for key in ("recipe", "plugin") if key in content})
    shared = overlay(overlay(shared, _beside(path, tables["settings"])), flags)
    variants: dict[str, Flags] = {}
    for name, changes in _variants(path, tables["variants"], tables["grid"], len(seeds)):
        if not FOLDER_NAME.fullmatch(name) or name.lower() in map(str.lower, variants):
            raise UserError(f"In {path}, the variant {name!r} cannot have a folder of its own. Rename it.")
        variants[name] = overlay(shared, _beside(path, changes))
        if taken := [key for key in SET_BY_THE_SWEEP if key in variants[name]]:
            raise UserError(f"A sweep sets {taken[0]} itself, from its `seeds` and its folder. Remove it.")
        if overridden := [key for key in changes if key in flags and key != "plugin"]:
            log.warning("The variant %s keeps its own %s, whatever the flag says", name, overridden[0])

    return Sweep(variants, seeds, tables["test"])


def _beside(path: Path, values: Flags) -> Flags:
    """Resolves the paths of a recipe and of plug-ins, which are relative to the sweep's file."""
    found = dict(values)
    if "plugin" in found:
        found["plugin"] = plugin_names(found["plugin"], path.parent)
    if found.get("recipe", RECIPES[0]) not in RECIPES:
        found["recipe"] = str(path.parent / str(found["recipe"]))
    return found


def _variants(path: Path, named: Flags, grid: Flags, seeds: int) -> Iterator[tuple[str, Flags]]:
    """Crosses each named variant with each combination of the grid's values."""
    for name, changes in named.items():
        if not isinstance(changes, dict):
            raise UserError(
                f"In {path}, the variant {name} must be a table. Write [variants.{name}], then its settings."
            )
        if both := changes.keys() & grid.keys():
            raise UserError(f"In {path}, both the grid and the variant {name} set {both.pop()}. Keep one.")
    for key, values in grid.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"In {path}, the grid's {key} must be a list of values, such as [1, 2].")
    if seeds * max(1, len(named)) * math.prod(map(len, grid.values())) > limits.SWEEP_RUNS:
        raise UserError(f"{path} asks for more than the limit of {limits.SWEEP_RUNS:,} runs. Divide it.")
    for (name, changes), values in itertools.product((named or {"": {}}).items(), itertools.product(*grid.values())):
        point = dict(zip(grid, values, strict=True))
        words = [re.sub(r"[^\w.=+-]+", "-", f"{key}={as_typed(key, value)}") for key, value in point.items()]
        yield ",".join(filter(None, [name, *words])) or "default", changes | point


@dataclass(frozen=True)
class SweepRun:
    """One variant with one seed."""

    name: str
    folder: Path
    flags: Flags
    test: Flags
    epochs: int
    data: str  # a digest of all the annotations and images. If it changes, the run checks its data and is tested again
    origin: Flags  # a digest of each local file of weights, by its setting, and the names of the `stated` settings

    def is_finished(self) -> bool:
        """Whether it has trained to its last epoch, and its selected model has been tested as the sweep asks."""
        if not all((self.folder / file).is_file() for file in (RESULT, METRICS, SETTINGS)):
            return False
        result = read_json(self.folder / RESULT)
        is_trained = read_metrics(self.folder)[-1]["epoch"] + 1 >= self.epochs
        if not is_trained or result["split"] != self.test.get("split", "test"):
            return False
        asked = read_json(self.folder / TEST_OPTIONS) if (self.folder / TEST_OPTIONS).is_file() else {}
        if asked.pop("data", self.data) != self.data or asked != json.loads(json.dumps(self.test, default=str)):
            return False
        record = read_record(self.folder)
        return not record or (result.get("run_id"), result.get("step")) == (record["run_id"], record["selected_step"])

    def run(self, **more: object) -> None:
        """Trains or resumes, and then tests. A failure is written to error.txt, and raised."""
        try:
            flags: Flags = {**self.flags, **more}
            settings = training_settings(flags | {"checkpoint_dir": self.folder, "resume": True})
            if any(_weights_digest(getattr(settings, name)) not in (None, self.origin.get(name)) for name in STARTS):
                raise UserError("The initial weights have changed since the sweep began. Start it from a copy of them.")
            write_text(self.folder / STARTING_WEIGHTS, json.dumps(self.origin))
            trained = train(**flags, checkpoint_dir=self.folder, resume=True)
            machine = {name: flags[name] for name in ("device", "gpus", "num_workers") if name in flags}
            options = machine | {"reranking": trained.settings.reranking} | self.test
            trained.test(**options, json=self.folder / RESULT, log_dir=self.folder)
            write_text(self.folder / TEST_OPTIONS, json.dumps(self.test | {"data": self.data}, default=str))
        except Interrupted:
            raise
        except Exception as error:
            write_text(self.folder / ERROR, f"{error}\n" if isinstance(error, UserError) else traceback.format_exc())
            raise


def plan_sweep(file: Path, out: Path, flags: Flags) -> list[SweepRun]:
    """Lists the runs seed by seed, so that a sweep that is cut short already compares every variant."""
    if "LOCAL_RANK" in os.environ:
        raise UserError("A sweep shares out its runs by itself, one to a GPU. Start it without torchrun.")
    sweep = read_sweep(file, flags)
    resolved = []
    for seed, (variant, values) in itertools.product(sweep.seeds, sweep.variants.items()):
        with _naming(variant):
            resolved.append((variant, seed, *_run_settings(values | {"seed": seed}, out / variant / f"seed_{seed}")))
    tested_on = _test_settings(sweep.test)  # the variants have loaded their plug-ins by now

    runs: list[SweepRun] = []
    unfinished: dict[str, Settings] = {}  # of one run of each variant
    data_digest = cache(_data_digest)
    weights_digest = cache(_weights_digest)
    for variant, seed, own, settings in resolved:
        folder = out / variant / f"seed_{seed}"
        data_sets = [
            (one.image_dir or (one.anno_dir and settings.image_dir), one.anno_dir, *one.columns.items())
            for one in (settings, tested_on)  # a test may name only other annotations of the same images
        ]
        data_sets += [(other, "") for other in (settings.validate_on, *settings.also_train_on)]
        with _naming(variant):
            data = " ".join(data_digest(*place) for place in data_sets if place[0])
        weights = {name: digest for name in WEIGHT_SETTINGS if (digest := weights_digest(getattr(settings, name)))}
        has_trained = any(folder.rglob("[!.]*.pth.tar")) and (folder / STARTING_WEIGHTS).is_file()
        noted = read_json(folder / STARTING_WEIGHTS) if has_trained else {}
        if changed := [name for name in weights if noted.get(name, weights[name]) != weights[name]]:
            raise UserError(f"{folder} started from weights that have changed since (--{changed[0]}). {START_AGAIN}")
        origin = {**weights, "stated": [*sweep.variants[variant], *read_recipe(settings.recipe, built_in=False)]}
        runs.append(SweepRun(f"{variant}/seed_{seed}", folder, own, sweep.test, settings.num_epoches, data, origin))
        if runs[-1].is_finished():
            (folder / ERROR).unlink(missing_ok=True)  # it had failed on changed data, which is now restored
        else:
            unfinished.setdefault(variant, settings)
    log.info("Sweep: %d runs, of which %d are finished", len(runs), sum(run.is_finished() for run in runs))
    if unfinished:
        _preflight(unfinished, tested_on, sweep.test.get("split", "test"))
    return runs


def _data_digest(image_dir: str, anno_dir: str, *columns: tuple[str, str]) -> str:
    """Digests a data set's annotation files and its images. The cache remembers the images that are unchanged."""
    from tbps.datasets.annotations import load_annotations
    from tbps.datasets.scan import path_digests, scan_changed_images

    annotations = load_annotations(image_dir, anno_dir, columns=dict(columns))
    paths = annotations.records.paths
    _, images = scan_changed_images(annotations.image_root, paths, path_digests(paths))
    return str([*map(file_digest, annotations.layout.files), digest(images.tobytes()), *columns])


def _weights_digest(model: str) -> int | None:
    """Digests the weights of a checkpoint, a run or a model's folder. A model on the hub gives None."""
    files = [Path(model), *(file for pattern in WEIGHT_FILES for file in sorted(Path(model).glob(pattern)))]
    return next(map(file_digest, filter(Path.is_file, files)), None) if model else None


@contextmanager
def _naming(variant: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"The variant {variant}: {error}") from None


def _run_settings(flags: Flags, folder: Path) -> tuple[Flags, Settings]:
    """Gives the flags and the settings with which the run in this folder starts or goes on.

    A new seed keeps the values of an earlier one, so that it is the same experiment even if a default has changed.
    """
    place = {"checkpoint_dir": folder, "resume": True}
    settings = training_settings(flags | place)
    if (folder / SETTINGS).is_file():
        return flags, _with_earlier_run(settings, [*flags, *read_recipe(settings.recipe, built_in=False)], folder)
    if other_seed := min(folder.parent.glob(f"seed_*/{SETTINGS}"), default=None):
        today = settings.stored()
        then = resumed_settings(settings, read_settings(other_seed.parent).stored()).stored()
        flags = flags | {name: value for name, value in then.items() if value != today.get(name)}
        settings = training_settings(flags | place)
    return flags, settings


def _test_settings(options: Flags) -> Settings:
    """Checks the table `[test]`, and gives the settings in it."""
    if options.get("split", "test") not in ("val", "test"):
        raise UserError("In [test], split must be val or test.")
    return check_keywords("test", {name: options[name] for name in options if name not in ("split", "report")}, TEST)


def _with_earlier_run(settings: Settings, stated: list[str], folder: Path) -> Settings:
    """Gives the settings with which the run in this folder would go on, and refuses one that had others."""
    before = read_settings(folder)
    # A value that the user no longer states goes back to the recipe's. Any other default stays as it was.
    then = read_json(folder / STARTING_WEIGHTS).get("stated", []) if (folder / STARTING_WEIGHTS).is_file() else []
    deleted = {name: value for name, value in settings.stored().items() if name in then and name not in stated}
    settings = resumed_settings(settings, before.stored() | deleted)
    changes = changed_settings(before, settings)
    for name in ("image_dir", "anno_dir", "validate_on", *STARTS):
        old, new = getattr(before, name), getattr(settings, name)
        are_there = old and new and Path(old).exists() and Path(new).exists()
        if (name in STARTS and bool(old) != bool(new)) or (are_there and not Path(old).samefile(new)):
            changes.append(f"--{name}: was {old or 'not given'}, is now {new or 'not given'}")
    if changes:
        raise UserError(f"{folder} was trained with other settings or code ({changes[0]}). {START_AGAIN}")
    return settings


def _preflight(variants: dict[str, Settings], test: Settings, split: str) -> None:
    """Raises the `UserError` that training a variant, or testing it on this split, would start with."""
    from tbps.datasets.annotations import load_annotations
    from tbps.training.launch import check_model, prepare_run

    other_set = load_annotations(test.image_dir, test.anno_dir, columns=test.columns) if test.image_dir else None
    with tempfile.TemporaryDirectory() as scratch:  # for a drawn data set
        for variant, settings in variants.items():
            with _naming(variant):
                run = prepare_run(settings.replace(checkpoint_dir=scratch))
                tested = other_set or run.data.annotations
                if not tested.has(""):  # a set without splits is tested whole
                    tested.table_of(split)
                check_model(run)
