from tbps.training.checking import Audit  # noqa: F401  MOVED
