"""Which changes to its settings a run does not survive."""

from pathlib import Path

from tbps.settings.registry import ABOUT
from tbps.settings.resolved import Settings, at_length


def changed_settings(earlier: Settings, settings: Settings) -> list[str]:
    """A line for each difference that forbids resuming. A run may grow longer, and its files may move."""
    before = earlier.stored()
    now = (
        at_length(settings, earlier.num_epoches) if settings.num_epoches > earlier.num_epoches else settings
    ).stored()

    def may_differ(name: str) -> bool:
        if name in ("backbone", "language_model") and before[name] not in ("", "bilstm"):  # a folder may have moved
            old, new = Path(before[name]), Path(now[name])
            return old.name == new.name or (bool(now[name]) and new.is_dir() and not old.exists())
        return name in ABOUT and ABOUT[name].free and name != "num_epoches"

    changed = [name for name, value in now.items() if value != before.get(name) and not may_differ(name)]
    return [f"--{name}: was {before.get(name)}, is now {now[name]}" for name in changed]
