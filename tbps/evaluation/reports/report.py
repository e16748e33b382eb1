from tbps.evaluation.report import draw, write_report  # noqa: F401  MOVED
