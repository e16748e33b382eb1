"""Notes where a run departs from the published run that its recipe describes."""

from tbps.settings import Settings, read_recipe

# Each recipe that describes a published run, with that run's number of GPUs where its code says.
PUBLISHED_GPUS = {"nafs": None, "clip": 1, "irra": 1, "rde": 1, "tbps_clip": 4, "tbps_clip_simplified": 4}


def departures(settings: Settings, devices: int) -> list[str]:
    """A sentence for a batch size, and one for a number of devices, that is not the published one."""
    implied = "" if settings.method == "nafs" else settings.method  # NAFS with no recipe runs on its flags' defaults
    name = settings.recipe or implied
    if name not in PUBLISHED_GPUS:
        return []
    notes, batch_size, gpus = [], read_recipe(name)["batch_size"], PUBLISHED_GPUS[name]
    if settings.batch_size != batch_size:
        notes.append(
            f"The published {name} run has a batch of {batch_size}, and this one {settings.batch_size}. That changes "
            "the number of negatives, so scores may differ. --micro_batch_size saves memory and keeps the batch"
        )
    if gpus and devices != gpus:
        notes.append(
            f"The published {name} run used {gpus} GPU(s), and this one uses {devices} device(s). "
            "The losses still see the whole batch"
        )
    return notes
