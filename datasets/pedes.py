from tbps.datasets.pedes import CuhkPedes

__all__ = ["CuhkPedes"]
