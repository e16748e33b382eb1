"""Text-based person search. `__init__.pyi` lists the public names, and docs/python.md describes them."""

import os

import lazy_loader

# These libraries report on their use unless they are told not to, and they read that when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Each name is imported on first use, so that `tbps --help` does not wait for PyTorch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
