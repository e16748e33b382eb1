from tbps.datasets.annotations import Frames, TrueBox, read_frames  # noqa: F401  MOVED
