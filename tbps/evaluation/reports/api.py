from tbps.evaluation.compare import FORMATS, Comparison, compare  # noqa: F401  MOVED
