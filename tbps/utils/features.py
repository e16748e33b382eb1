from tbps.utils.tensors import Features, concatenate, take  # noqa: F401  MOVED
