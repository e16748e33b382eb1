from tbps.training.checking import UnreadableImages  # noqa: F401  MOVED
