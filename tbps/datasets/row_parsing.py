from tbps.datasets.columns import identity_text  # noqa: F401  MOVED
