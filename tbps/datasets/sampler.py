from tbps.datasets.loaders import EpochSampler  # noqa: F401  MOVED
