from tbps.search.stores import create_store, open_store, shown_place  # noqa: F401  MOVED
