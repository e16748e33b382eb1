from tbps.datasets import check_paths  # noqa: F401  MOVED
