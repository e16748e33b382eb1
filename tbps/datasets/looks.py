from tbps.datasets.images import PERCEPTUAL_HASH_BYTES as LOOK_BYTES  # noqa: F401  MOVED
from tbps.datasets.images import are_copies  # noqa: F401  MOVED
from tbps.datasets.images import are_dressed_alike  # noqa: F401  MOVED
from tbps.datasets.images import clothes_histogram  # noqa: F401  MOVED
from tbps.datasets.images import hash_rows as as_rows  # noqa: F401  MOVED
from tbps.datasets.images import matches_hash as is_look_of  # noqa: F401  MOVED
from tbps.datasets.images import mirrored_hash as mirrored_look_of  # noqa: F401  MOVED
from tbps.datasets.images import pairs_of_copies  # noqa: F401  MOVED
from tbps.datasets.images import perceptual_hash as look_of  # noqa: F401  MOVED
