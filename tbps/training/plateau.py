from tbps.training.schedules import RateOnPlateau, SettingOnPlateau  # noqa: F401  MOVED
