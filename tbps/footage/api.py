from tbps.footage.cropping import crop  # noqa: F401  MOVED
