"""An earlier import path, kept for programs that use it."""

from tbps.api.checking import audit
from tbps.datasets.findings import Audit

__all__ = ["Audit", "audit"]
