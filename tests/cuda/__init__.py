"""The CUDA checks. `tests/test_cuda.py` runs them in a process of their own."""
