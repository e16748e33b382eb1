from tbps.datasets.sources.benchmarks import CUHK_PEDES as SOURCE  # noqa: F401  MOVED
