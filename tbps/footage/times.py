from tbps.footage.clocks import local_time, parse_cut_off, parse_time  # noqa: F401  MOVED
from tbps.footage.video import timecode as clock  # noqa: F401  MOVED
