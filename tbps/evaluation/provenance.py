from tbps.evaluation.split import SplitContent  # noqa: F401  MOVED
