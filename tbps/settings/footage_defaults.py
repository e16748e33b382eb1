"""The defaults of the flags for footage. This module imports nothing, because --help reads it."""

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
DEFAULT_FPS = 2.0
CROPS_EACH = 4  # of a track, for `tbps crop`
