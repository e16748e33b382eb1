"""Lists a sweep's runs, and checks all of them before the first one trains."""

import logging
import os
from pathlib import Path

from tbps.datasets.paths import check_paths
from tbps.models.run_folder import SETTINGS, read_settings
from tbps.settings import Settings, overlay, validate
from tbps.settings.comparing import changed_settings
from tbps.settings.resolved import resumed_settings
from tbps.training.flags import training_settings
from tbps.training.sweeps.file import read_sweep
from tbps.training.sweeps.sweep_run import SweepRun
from tbps.utils.aliases import Flags
from tbps.utils.errors import UserError

log = logging.getLogger(__name__)


def plan_sweep(file: Path, out: Path, flags: Flags) -> list[SweepRun]:
    """The runs, seed by seed, so that a sweep that is cut short already compares every variant."""
    if "LOCAL_RANK" in os.environ:
        raise UserError("A sweep shares out its runs by itself, one to a GPU. Start it without torchrun.")
    sweep = read_sweep(file, flags)
    runs, to_check = list[SweepRun](), dict[str, Settings]()
    earlier = {variant: min((out / variant).glob(f"seed_*/{SETTINGS}"), default=None) for variant in sweep.variants}
    for seed in sweep.seeds:
        for variant, values in sweep.variants.items():
            folder, own = out / variant / f"seed_{seed}", values | {"seed": seed}
            place = {"checkpoint_dir": folder, "resume": True}
            try:
                settings = training_settings(own | place)
                _check_test(sweep.test)
                if not (folder / SETTINGS).is_file() and (kept := _kept_from(earlier[variant], settings)):
                    own |= kept
                    settings = training_settings(own | place)
                settings = _with_earlier_run(settings, folder)
            except UserError as error:
                raise UserError(f"The variant {variant}: {error}") from None
            runs.append(SweepRun(f"{variant}/seed_{seed}", folder, own, sweep.test, settings.num_epoches))
            if not runs[-1].is_finished():
                to_check.setdefault(variant, settings)
    log.info("Sweep: %d runs, of which %d are finished", len(runs), sum(run.is_finished() for run in runs))
    if to_check:
        from tbps.training.sweeps.preflight import Preflight

        with Preflight() as preflight:
            for variant, settings in to_check.items():
                try:
                    preflight.check(settings, sweep.test)
                except UserError as error:
                    raise UserError(f"The variant {variant}: {error}") from None
    return runs


def _check_test(options: Flags) -> None:
    if options.get("split", "test") not in ("val", "test"):
        raise UserError("In [test], split must be val or test.")
    given = validate(overlay({}, {name: value for name, value in options.items() if name not in ("split", "report")}))
    if given.image_dir:
        check_paths(given.image_dir, given.anno_dir)


def _kept_from(other_seed: Path | None, settings: Settings) -> Flags:
    """The flags that make a new seed the same experiment as an earlier one, although a default has changed since."""
    if other_seed is None:
        return {}
    today, then = settings.stored(), resumed_settings(settings, read_settings(other_seed.parent).stored()).stored()
    return {name: value for name, value in then.items() if value != today.get(name)}


def _with_earlier_run(settings: Settings, folder: Path) -> Settings:
    """The settings with which the run in this folder would go on. One with other settings is refused."""
    if (folder / SETTINGS).is_file():
        before = read_settings(folder)
        settings = resumed_settings(settings, before.stored())
        changes = changed_settings(before, settings)
        # A resumed run's data is checked by its content. A finished run is not opened again, so its paths must do.
        for name in ("image_dir", "anno_dir", "validate_on", "init_from"):
            old, new = getattr(before, name), getattr(settings, name)
            if old and new and Path(old).exists() and Path(new).exists() and not Path(old).samefile(new):
                changes.append(f"--{name}: was {old}, is now {new}")
        if changes:
            raise UserError(
                f"{folder} was trained with other settings ({changes[0]}). Rename the variant, or change --out."
            )
    return settings
