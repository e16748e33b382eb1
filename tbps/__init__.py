"""Text-based person search."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tbps.encoder import load_model
    from tbps.search.index import Index

__all__ = ["Index", "load_model"]
_HOMES = {"Index": "tbps.search.index", "load_model": "tbps.encoder"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `tbps --help` does not wait for PyTorch.
    if name not in _HOMES:
        raise AttributeError(f"module 'tbps' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
