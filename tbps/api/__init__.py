"""The Python API: the only code that wires the parts together. The commands call these same functions."""
