from tbps.adaptation.api import caption  # noqa: F401  MOVED
