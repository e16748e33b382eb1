from tbps.evaluation.split import eval_split as protocol_of  # noqa: F401  MOVED
