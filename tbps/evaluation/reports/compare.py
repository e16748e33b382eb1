from tbps.evaluation.compare import render  # noqa: F401  MOVED
