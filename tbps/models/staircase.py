"""An earlier import path, kept for programs that use it."""

from tbps.methods.nafs.staircase import Staircase, pool, stripes

__all__ = ["Staircase", "pool", "stripes"]
