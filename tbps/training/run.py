from tbps.training.api import Run  # noqa: F401  MOVED
