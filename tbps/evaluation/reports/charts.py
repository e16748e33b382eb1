from tbps.evaluation.report import Chart, draw  # noqa: F401  MOVED
