from tbps.search.stores.folder import FolderStore  # noqa: F401  MOVED
