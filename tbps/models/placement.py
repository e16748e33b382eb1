from tbps.training.step import training_devices  # noqa: F401  MOVED
from tbps.utils.devices import gpus_among  # noqa: F401  MOVED
