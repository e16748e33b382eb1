from tbps.inference.language.description import Phrases  # noqa: F401  MOVED
