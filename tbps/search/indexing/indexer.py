from tbps.search.indexing import Indexer  # noqa: F401  MOVED
