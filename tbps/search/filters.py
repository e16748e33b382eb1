from tbps.search.records import Filter  # noqa: F401  MOVED
