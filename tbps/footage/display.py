from tbps.footage.video import THREADS  # noqa: F401  MOVED
