from tbps.datasets.images import (  # noqa: F401  MOVED
    LOOK_BYTES,
    are_copies,
    are_dressed_alike,
    as_rows,
    clothes_histogram,
    is_look_of,
    look_of,
    mirrored_look_of,
    pairs_of_copies,
)
