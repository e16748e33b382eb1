from tbps.datasets.sample import sample  # noqa: F401  MOVED
