from tbps.adaptation import CAPTIONS_EACH, DEFAULT_CAPTIONER  # noqa: F401  MOVED
