from tbps.evaluation.compare import paired_difference  # noqa: F401  MOVED
