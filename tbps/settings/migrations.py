from tbps.settings.legacy import BEFORE_IT_EXISTED, UNRECORDED, upgraded  # noqa: F401  MOVED
