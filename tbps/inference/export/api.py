from tbps.inference.api import FORMATS, export_model  # noqa: F401  MOVED
