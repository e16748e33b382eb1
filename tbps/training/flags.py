from tbps.training.api import training_settings  # noqa: F401  MOVED
