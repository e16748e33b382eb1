"""Counts the training images that `--skip_unreadable` leaves out."""

import logging

from tbps.datasets.pedes import PairDataset
from tbps.models.checkpoint import DataRecord
from tbps.utils import distributed
from tbps.utils.features import Features

log = logging.getLogger(__name__)


class UnreadableImages:
    """Some were left out at the start. Others have a sound header, and fail only when a loader decodes them."""

    def __init__(self, dataset: PairDataset, share: float, data: DataRecord) -> None:
        """The count is kept in `data`, which the checkpoints hold."""
        self.dataset, self.share, self.data = dataset, share, data
        self._at_start, self._later = len(data.get("skipped", ())), set(data.get("unreadable", ()))

    @property
    def total(self) -> int:
        """How many there have been so far."""
        return self._at_start + len(self._later)

    def count(self, batch: Features) -> str:
        """Takes note of those in a batch. Gives a message if they would be more than the share that is allowed."""
        if "unreadable" not in batch:
            return ""
        own = set(batch.pop("unreadable").tolist()) - self._later - {-1}
        if not distributed.largest(len(own))[0]:
            return ""
        found = sorted(set[int]().union(*distributed.gather_objects(own)))
        names = ", ".join(str(self.dataset.image_root / self.dataset.paths[image]) for image in found)
        if self.total + len(found) > self.share * (self._at_start + len(self.dataset.paths)):
            return (
                f"With {names}, {self.total + len(found):,} training images cannot be read, which is more than "
                f"--skip_unreadable {self.share:g} allows. Replace them, or raise that share."
            )
        self._later.update(found)
        self.data["unreadable"] = sorted(self._later)
        log.warning("Skipped %s, which cannot be read (%s so far)", names, f"{self.total:,}")
        return ""
