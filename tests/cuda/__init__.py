"""The CUDA checks. `test_cuda.py` runs them in a process of their own."""
