from tbps.training.checking import CheckedImages, check_run_images  # noqa: F401  MOVED
