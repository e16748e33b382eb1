"""Whether adapting helped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tbps.evaluation.differences import paired_difference
from tbps.models.checkpoint import open_checkpoint
from tbps.models.run_folder import BEST, LAST


@dataclass(frozen=True)
class Adapted:
    """What `adapt` made. The scores are the mAP of sentences on the validation data."""

    model: Path  # the run's folder, which `load_model` and `--model_path` take
    before: float
    after: float
    interval: list[float] | None  # 95%, of their difference
    is_changed: bool  # False if no epoch beat the starting model, which the folder then holds

    @classmethod
    def of_run(cls, folder: Path) -> Self:
        """From a finished run that validated its start."""
        checkpoint = open_checkpoint(folder / LAST)
        best = checkpoint.training and checkpoint.training.best
        assert best and best["evaluation"]
        before, after = checkpoint.data["before_training"], best["evaluation"]["result"]
        own, start = (np.array([result["per_identity"]["mAP"]]) for result in (after, before))
        difference = paired_difference(own, start, np.array(after["per_identity"]["queries"]), same_seeds=True)
        return cls(folder, before["t2i"]["mAP"], after["t2i"]["mAP"], difference["over_identities"], best["step"] > 0)

    @property
    def helped(self) -> bool:
        """Whether the gain is more than chance explains."""
        return self.interval is not None and self.interval[0] > 0

    def __str__(self) -> str:
        if not self.is_changed:
            return (
                f"It did not help: sentences found the held-out people no better than before (mAP {self.before:.1f}). "
                f"{self.model / BEST} is therefore the starting model."
            )
        interval = " [{:+.1f}, {:+.1f}]".format(*self.interval) if self.interval else ""
        return (
            f"{'It helped' if self.helped else 'It may have helped, but chance could explain the gain'}: "
            f"the mAP of sentences on the held-out people went from {self.before:.1f} to {self.after:.1f}, "
            f"a gain of {self.after - self.before:+.1f}{interval}. Use the model with --model_path {self.model}."
        )
