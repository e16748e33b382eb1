from tbps.datasets.loaders import ImageFiles, ReadableImages, batches_of, default_workers, make_loader, stop_workers  # noqa: F401  MOVED
