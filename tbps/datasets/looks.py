"""A picture's look: 32 bytes that hardly change when it is saved again or resized. They cannot show a face."""

import numpy as np
from PIL import Image

HASH_BYTES, LOOK_BYTES = 8, 32  # a perceptual hash, which ignores colour, and then the mean colours of 4x2 cells
# Copies differ by less than this. No test picture of Market-1501 comes this near to one of its training pictures.
COPY_BITS, COPY_LEVELS = 10, 6
CLOTHES_LEVELS = 35  # between two pictures of one person from one camera
BANDS, LEVELS = 4, 5  # a person's clothes are a histogram for each band of the body, with LEVELS³ bins


def look_of(image: Image.Image) -> bytes:
    """The look of an RGB image."""
    import imagehash  # a search does without it

    return np.packbits(imagehash.phash(image).hash).tobytes() + _colours(image)


def _colours(image: Image.Image) -> bytes:
    return image.resize((2, 4), Image.Resampling.BOX).tobytes()


def mirrored_look_of(image: Image.Image) -> bytes:
    """The look of its mirror image."""
    return look_of(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def as_rows(looks: bytes) -> np.ndarray:
    """One look, or several in a row, as [looks, 32] uint8."""
    return np.frombuffer(looks, np.uint8).reshape(-1, LOOK_BYTES)


def are_copies(looks: np.ndarray, others: np.ndarray, tolerance: float = 1.0) -> np.ndarray:
    """For each row, whether the two show the same picture. Either side may be a single row."""
    bits = np.bitwise_count(looks[:, :HASH_BYTES] ^ others[:, :HASH_BYTES]).sum(1)
    levels = np.abs(looks[:, HASH_BYTES:].astype(np.int16) - others[:, HASH_BYTES:]).max(1)
    return (bits <= tolerance * COPY_BITS) & (levels <= tolerance * COPY_LEVELS)


def is_look_of(look: bytes, image: Image.Image, tolerance: float = 1.0) -> bool:
    """Whether the image is a copy of the one with this look. Most are told apart by their colours, which is quick."""
    has_its_colours = are_copies(as_rows(look), as_rows(look[:HASH_BYTES] + _colours(image)), tolerance)[0]
    return bool(has_its_colours and are_copies(as_rows(look), as_rows(look_of(image)), tolerance)[0])


def are_dressed_alike(looks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each row, whether the two crops have much the same colours from the chest to the knees."""
    ours, theirs = (one[:, HASH_BYTES:].reshape(-1, 4, 2, 3)[:, 1:3].mean(2) for one in (looks, others))
    return np.abs(ours - theirs).max((1, 2)) <= CLOTHES_LEVELS


def clothes_histogram(crop: Image.Image) -> np.ndarray:
    """A histogram that sums to 1, of the middle of the box, since its sides are mostly background."""
    width, height = crop.size
    middle = crop.resize((8, 8 * BANDS), Image.Resampling.BOX, (0.25 * width, 0, 0.75 * width, height))
    # The square root gives dark clothes, which most people wear, more of the bins.
    levels = np.sqrt(np.asarray(middle).reshape(BANDS, -1, 3) / 255) * (LEVELS - 1)
    shares = (1 - np.abs(levels[..., None] - np.arange(LEVELS))).clip(0)  # each pixel is shared by its nearest bins
    counts = np.einsum("bpi,bpj,bpk->bijk", *shares.transpose(2, 0, 1, 3)).flatten()
    return counts / counts.sum()


def pairs_of_copies(looks: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `looks` and of `others` for every pair that shows the same picture."""
    from scipy.spatial import KDTree

    if not len(looks) or not len(others):
        return np.empty(0, int), np.empty(0, int)
    trees = KDTree(looks[:, HASH_BYTES:]), KDTree(others[:, HASH_BYTES:])
    near = trees[0].sparse_distance_matrix(trees[1], COPY_LEVELS, p=np.inf, output_type="ndarray")
    near = near[are_copies(looks[near["i"]], others[near["j"]])]
    return near["i"], near["j"]
