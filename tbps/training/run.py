"""`tbps.Run`: a training run on disk."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tbps.evaluation.api import TestOptions, test
from tbps.models.run_folder import BEST, DATA_PLACE, LAST, METRICS, read_metrics
from tbps.settings import Settings, validate
from tbps.settings.keywords import ModelKeywords
from tbps.utils.directory import PathLike, read_json
from tbps.utils.errors import UserError
from tbps.utils.results import EpochLine, Result

if TYPE_CHECKING:
    from tbps.inference.onnx import OnnxModel
    from tbps.inference.pytorch import Encoder
    from tbps.models.checkpoint import Checkpoint


class Run:
    """A run, finished or not. `folder` holds its checkpoints, and `log_dir` its metrics if they lie elsewhere."""

    def __init__(self, folder: PathLike, log_dir: PathLike | None = None) -> None:
        self.folder, self.log_dir = Path(folder), Path(log_dir or folder)
        if not any((self.folder / file).is_file() for file in (LAST, BEST)):
            raise UserError(f"{folder} is not a run: it holds neither {LAST} nor {BEST}.")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _checkpoint(self) -> "Checkpoint":
        from tbps.models.checkpoint import open_checkpoint

        return open_checkpoint(self.folder / LAST if (self.folder / LAST).is_file() else self.folder)

    @property
    def history(self) -> list[EpochLine]:
        """The lines of metrics.jsonl, one for each finished epoch."""
        if (self.log_dir / METRICS).is_file():
            return read_metrics(self.log_dir)
        state = self._checkpoint().training
        return state.history if state else []

    @property
    def settings(self) -> Settings:
        """The settings that it was trained with."""
        return validate(self._checkpoint().settings)

    def test(self, **options: Unpack[TestOptions]) -> Result:
        """Scores the selected model, as `tbps.test` does. The data is the run's own, unless `image_dir` is given."""
        return test(self.folder, **options if "image_dir" in options else self._own_data() | options)

    def _own_data(self) -> TestOptions:
        checkpoint = self._checkpoint()
        noted = read_json(self.folder / DATA_PLACE) if (self.folder / DATA_PLACE).is_file() else checkpoint.data
        places: list[Any] = [noted, checkpoint.settings]  # the absolute paths, and those that were typed
        if checkpoint.settings.get("generate_sample"):
            places.append({"image_dir": self.folder / "sample"})
        for place in places:
            if place.get("image_dir") and Path(place["image_dir"]).is_dir():
                return {
                    "image_dir": place["image_dir"],
                    "anno_dir": place.get("anno_dir", ""),
                    "columns": checkpoint.settings.get("columns", {}),
                }
        raise UserError(f"The data of {self.folder} is no longer where it was. Give its place as image_dir.")

    def model(self, **settings: Unpack[ModelKeywords]) -> "Encoder | OnnxModel":
        """The selected model, as `tbps.load_model` gives it."""
        from tbps.inference.loading import load_model  # slow to import, and a wrong flag should not wait for that

        return load_model(self.folder, **settings)
