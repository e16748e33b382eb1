from tbps.settings.scopes import CROPS_EACH, DEFAULT_DETECTOR, DEFAULT_FPS  # noqa: F401  MOVED
