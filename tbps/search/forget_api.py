from tbps.search.api import forget  # noqa: F401  MOVED
