from tbps.training.sweep_plan import read_sweep  # noqa: F401  MOVED
