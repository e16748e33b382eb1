"""From the flags of `tbps train` to a run's settings. It imports PyTorch only to open a checkpoint."""

from pathlib import Path

from tbps.settings import Settings, resolve, validate
from tbps.settings.plugins import load_plugins, plugin_names
from tbps.settings.resolved import inherited_settings
from tbps.utils.aliases import Flags

PLACE_SETTINGS = ("recipe", "checkpoint_dir", "log_dir", "nsave", "resume", "overwrite", "model_path", "init_from")


def training_settings(flags: Flags) -> Settings:
    """The settings that these flags mean. With `init_from`, some come from that checkpoint."""
    if not flags.get("init_from"):
        return resolve(flags)

    from tbps.models.checkpoint import open_checkpoint
    from tbps.training.resume import checkpoint_to_resume

    load_plugins(plugin_names(flags.get("plugin", [])))
    place = validate({name: value for name, value in flags.items() if name in PLACE_SETTINGS})
    gone = place.resume and not Path(place.init_from).exists()  # a run that has started no longer needs it
    source = (checkpoint_to_resume(place) if gone else None) or open_checkpoint(place.init_from)
    return inherited_settings(flags, source.settings)
