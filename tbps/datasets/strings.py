from tbps.datasets.records import PackedStrings  # noqa: F401  MOVED
