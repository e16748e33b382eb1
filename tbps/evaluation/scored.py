from tbps.evaluation.evaluator import ScoredSplit  # noqa: F401  MOVED
