"""Measurements of speed and memory. `python benchmarks/run.py` is the way in."""
