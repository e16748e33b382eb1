from tbps.footage.detectors import load_detection, load_detector  # noqa: F401  MOVED
