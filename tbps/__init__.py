"""Text-based person search. docs/python.md describes these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tbps.api.captioning import caption
    from tbps.api.checking import check
    from tbps.api.comparing import compare
    from tbps.api.cropping import crop
    from tbps.api.exporting import export_model
    from tbps.api.index import Index
    from tbps.api.run import Run
    from tbps.api.sampling import sample
    from tbps.api.serving import serve
    from tbps.api.testing import test
    from tbps.api.training import train
    from tbps.datasets.sources import register_dataset
    from tbps.detectors.loading import load_detector
    from tbps.encoders.loading import load_model
    from tbps.errors import Interrupted, UserError
    from tbps.evaluation.metrics import evaluate_scores
    from tbps.experiments.sweeping import sweep
    from tbps.results import Result
    from tbps.search.forgetting import forget
    from tbps.settings import Options, register_loss, register_method, setting

__all__ = [
    "Index",
    "Interrupted",
    "Options",
    "Result",
    "Run",
    "UserError",
    "caption",
    "check",
    "compare",
    "crop",
    "evaluate_scores",
    "export_model",
    "forget",
    "load_detector",
    "load_model",
    "register_dataset",
    "register_loss",
    "register_method",
    "sample",
    "serve",
    "setting",
    "sweep",
    "test",
    "train",
]
_HOMES = {
    "Index": "tbps.api.index",
    "Interrupted": "tbps.errors",
    "Options": "tbps.settings",
    "Result": "tbps.results",
    "Run": "tbps.api.run",
    "UserError": "tbps.errors",
    "caption": "tbps.api.captioning",
    "check": "tbps.api.checking",
    "compare": "tbps.api.comparing",
    "crop": "tbps.api.cropping",
    "evaluate_scores": "tbps.evaluation.metrics",
    "export_model": "tbps.api.exporting",
    "forget": "tbps.search.forgetting",
    "load_detector": "tbps.detectors.loading",
    "load_model": "tbps.encoders.loading",
    "register_dataset": "tbps.datasets.sources",
    "register_loss": "tbps.settings",
    "register_method": "tbps.settings",
    "sample": "tbps.api.sampling",
    "serve": "tbps.api.serving",
    "setting": "tbps.settings",
    "sweep": "tbps.experiments.sweeping",
    "test": "tbps.api.testing",
    "train": "tbps.api.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tbps --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module 'tbps' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
