"""Sweeps: many runs, checked beforehand and shared out over processes."""
