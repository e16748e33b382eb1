from tbps.datasets.formats import read_rows  # noqa: F401  MOVED
