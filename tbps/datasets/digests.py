from tbps.datasets.scan import ImageTable, SeenImages, content_digests, digest, read_digests, write_digests  # noqa: F401  MOVED
