from tbps.models.checkpoint import write_bundle_weights  # noqa: F401  MOVED
