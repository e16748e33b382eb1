from tbps.training.sweep_plan import plan_sweep  # noqa: F401  MOVED
