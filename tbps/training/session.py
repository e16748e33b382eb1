from tbps.training.launch import run_training  # noqa: F401  MOVED
