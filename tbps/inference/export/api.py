from tbps.inference.api import export_model  # noqa: F401  MOVED
