from tbps.inference.api import load_for_update, load_model, load_recorded, open_model  # noqa: F401  MOVED
