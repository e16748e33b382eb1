from tbps.utils.tensors import read_tensor_file, write_tensor_file  # noqa: F401  MOVED
