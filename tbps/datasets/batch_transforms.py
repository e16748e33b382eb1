from tbps.datasets.transforms import BLUR_SIZE, distort, draw_distortion  # noqa: F401  MOVED
