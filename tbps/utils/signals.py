from tbps.utils.process import STOP_SIGNALS, deferred_signals  # noqa: F401  MOVED
