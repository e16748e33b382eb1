"""Finds what would stop a run at its start, without loading any weights."""

import tempfile
from pathlib import Path
from typing import Self

from tbps.datasets.annotations import load_annotations
from tbps.datasets.paths import check_paths
from tbps.datasets.pedes import PairDataset
from tbps.datasets.sampler import EpochSampler
from tbps.models.checkpoint import open_checkpoint
from tbps.models.model import Model
from tbps.models.pretrained import PartsRecord
from tbps.settings import Settings, validate
from tbps.training.data import TrainingData, read_training_data
from tbps.training.session import check_method, with_sample
from tbps.training.step import count_chunks
from tbps.utils.aliases import Flags

# The settings that `read_training_data` looks at.
DATA_SETTINGS = {
    "image_dir",
    "anno_dir",
    "columns",
    "also_train_on",
    "validate_on",
    "skip_unreadable",
    "select_on",
    "holdout",
    "split_seed",
    "group_repeats",
    "num_classes",
    "scheduler",
    "plateau_metric",
    "adapt_setting",
    "adapt_metric",
    "eval_steps",
}


class Preflight:
    """Checks one run's settings after another. Runs that follow each other with the same data read it once."""

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory()
        self._data: dict[str, tuple[TrainingData, PairDataset]] = {}
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def check(self, settings: Settings, test: Flags) -> None:
        """Raises the `UserError` that training, or testing with these options, would start with."""
        check_method(settings)
        settings = with_sample(settings, Path(self._scratch.name, "sample"))
        check_paths(settings.image_dir, settings.anno_dir)
        key = settings.model_dump_json(include=DATA_SETTINGS)
        if key not in self._data:
            data = read_training_data(settings)
            self._data = {key: (data, PairDataset(settings.image_dir, None, "train", 0, annotations=data.annotations))}
        data, pairs = self._data[key]
        if "image_dir" not in test:
            data.annotations.table_of(test.get("split", "test"))
        else:
            place = validate({name: test[name] for name in ("image_dir", "anno_dir", "columns") if name in test})
            if not (other := load_annotations(place.image_dir, place.anno_dir, columns=place.columns)).has(""):
                other.table_of(test.get("split", "test"))
        EpochSampler(
            pairs.labels, settings.batch_size, 0, settings.pairs_per_identity if settings.sampler != "random" else 0
        )
        has_source = settings.init_from and Path(settings.init_from).exists()
        # Given a record of its parts, even an empty one, a model fetches only its configuration and its tokenizer.
        parts = (open_checkpoint(settings.init_from).parts if has_source else None) or PartsRecord()
        count_chunks(Model(settings.replace(num_classes=1), parts=parts, captions=pairs.captions), settings, 0)
