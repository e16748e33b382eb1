"""Tells the user what a run is about to do, and where that departs from a published run."""

from tbps.datasets.annotations import describe_counts, log_annotations
from tbps.datasets.loaders import MOST_COMPARED_PAIRS
from tbps.datasets.pedes import PairDataset
from tbps.evaluation.results import SELECTIONS
from tbps.models.model import Model
from tbps.models.run_folder import SPLITS
from tbps.settings import ABOUT, RECIPES, Settings, describe_settings, listed, resolve
from tbps.training.data import TrainingData
from tbps.utils import log

LARGE_VALIDATION = 100_000  # images; every caption is scored against every one of them
COUNTED_CAPTIONS = 2000  # a sample, to estimate how many training captions are cut
# Each recipe that describes a published run, with that run's number of GPUs where its code says.
PUBLISHED_GPUS = {"nafs": None, "clip": 1, "irra": 1, "rde": 1, "tbps_clip": 4, "tbps_clip_simplified": 4}


def log_plan(settings: Settings, data: TrainingData) -> None:
    """Logs the settings, the data, and anything about them that the user should know."""
    log.info("Settings: %s", describe_settings(settings))
    schedule = {name: value for name, value in settings if name in ABOUT and ABOUT[name].in_schedule}
    schedule = {name: value for name, value in schedule.items() if value and ABOUT[name].used(settings)}
    plan = f"{settings.num_epoches} epochs, batch size {settings.batch_size}, learning rate {settings.lr:g}"
    log.info("Plan: %s, %s", plan, listed(schedule))
    last = settings.num_epoches - settings.given("epoches_decay")  # a recipe may have a milestone at its very end
    if late := [epoch for epoch in schedule.get("epoches_decay", ()) if epoch > last]:
        log.warning("The run ends before epoch %d, so that milestone of --epoches_decay has no effect", late[0])
    log_annotations(data.annotations)
    for other in data.further_sets:
        log.info("The train split includes that of %s: %s", other.name, describe_counts(other.counts()["train"]))
        log_annotations(other)
    if data.validation is not data.annotations:
        log.info("The run validates on %s:", data.validation.name)
        log_annotations(data.validation)
    if skipped := len(data.images.skipped):
        log.warning("Skipped %s unreadable training image(s). `tbps check` lists them", f"{skipped:,}")
    if len(data.images.scored) > LARGE_VALIDATION:
        log.warning(
            "Each validation scores %s images, which is slow. --validate_on takes a smaller set",
            f"{len(data.images.scored):,}",
        )
    if "test" in data.made_splits:
        log.info("The file has no splits, so they were made by identity (--split_seed). They are saved as %s", SPLITS)
    elif data.made:
        log.info(
            "There is no validation split, so %d training identities are held out as one. "
            "--select_on last trains on all of them",
            data.annotations.counts()["val"][0],
        )
    if settings.select_on == "test":
        log.warning("The best model will be %s", SELECTIONS["test"])
    if idle := settings.idle_flags():
        log.warning("With this method, losses and schedule, these flags have no effect: %s", ", ".join(idle))
    if not data.made and (idle := [f"--{name}" for name in ("holdout", "split_seed") if settings.given(name)]):
        log.warning("No split has to be made, so these flags have no effect: %s", ", ".join(idle))
    if settings.hard_negatives and data.annotations.counts()["train"][2] > MOST_COMPARED_PAIRS:
        log.warning("--hard_negatives has no effect on more than %s training pairs", f"{MOST_COMPARED_PAIRS:,}")
    if settings.back_translation and not data.annotations.table_of("train").has_paraphrases.any():
        log.warning("--back_translation has no effect, because the annotations have no column captions_bt")


def log_size(model: Model) -> None:
    """Logs the number of parameters."""
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    log.info("%s", f"{model.settings.method}: {total:,} parameters, {trainable:,} of them trainable")


def log_cut_captions(model: Model, dataset: PairDataset) -> None:
    """Warns if captions are longer than the model reads."""
    pairs = range(0, len(dataset), len(dataset) // COUNTED_CAPTIONS + 1)
    if cut := model.inputs.tokenizer.count_cut((dataset.captions[pair] for pair in pairs), model.inputs.length):
        log.warning(
            "About %.1f%% of the training captions are longer than the %d tokens that the model reads, and are cut",
            100 * cut / len(pairs),
            model.inputs.length,
        )


def departures(settings: Settings, devices: int) -> list[str]:
    """Notes every setting that is not that of the recipe's published run, and another number of devices."""
    if (name := settings.from_recipe if settings.from_recipe in RECIPES else settings.method) not in PUBLISHED_GPUS:
        return []
    ours = settings.stored() | {"devices": devices}
    published = resolve({"recipe": name}).stored().items()
    # What a new run would inherit from a checkpoint is the recipe. The rest says where the data lies and how to run.
    theirs = {
        key: one for key, one in published if ABOUT[key].inherited and ABOUT[key].used(settings) and one != "auto"
    }
    theirs |= {"caption_noise": 0, "init_from": "", "also_train_on": [], "devices": PUBLISHED_GPUS[name] or devices}
    changed = [key for key in theirs if theirs[key] != ours[key]]
    own, other = (listed({key: values[key] for key in changed}) for values in (ours, theirs))
    return [f"This run has {own}. The published {name} run has {other}"] if changed else []
