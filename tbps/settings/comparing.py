from tbps.settings.resolved import changed_settings  # noqa: F401  MOVED
