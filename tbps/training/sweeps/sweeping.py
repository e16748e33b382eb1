from tbps.training.sweep import _slots, sweep  # noqa: F401  MOVED
