"""An earlier import path, kept for programs that use it."""

from tbps.methods.nafs.importer import RENAMED, STRIPE_LISTS, convert, is_nafs_file

__all__ = ["RENAMED", "STRIPE_LISTS", "convert", "is_nafs_file"]
