from tbps.datasets.records import SPLIT_CODES, RecordTable  # noqa: F401  MOVED
