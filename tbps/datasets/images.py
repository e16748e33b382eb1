"""Opens an image file, and describes the picture so that copies of it can be recognised."""

import io
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms

from tbps.utils import UnreadableImage, first_line, limits

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
UNREAD_SUFFIXES = (".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".psd", ".tga")
UPRIGHT = {  # what undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow warns of odd tags in files that it reads well. Threads open images, so `catch_warnings` would not be safe.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


@contextmanager
def _opened(path: Path, content: bytes | None = None) -> Iterator[Image.Image]:
    try:
        with Image.open(path if content is None else io.BytesIO(content), formats=FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError  # as Pillow does past its own limit
            yield image
    except Image.DecompressionBombError:
        raise UnreadableImage(
            f"The image {path} exceeds the limit of {limits.IMAGE_PIXELS:,} pixels. Shrink it."
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # each format's decoder has errors of its own
        is_file = os.path.isfile(path)  # noqa: PTH113 (pathlib's fails in a folder that is locked)
        reason = "the file is empty" if is_file and not path.stat().st_size else first_line(error)
        if content is not None:
            reason = f"it is damaged, or none of {', '.join(FORMATS)}"
        elif path.suffix.lower() in UNREAD_SUFFIXES and is_file:
            reason = f"tbps does not read {path.suffix} files, so it has to be converted to JPEG or PNG"
        raise UnreadableImage(f"Cannot read the image {path}: {reason}. Replace the file, or leave it out.") from None


def load_image(path: Path, *, enough: tuple[int, int] | None = None, content: bytes | None = None) -> Image.Image:
    """Decodes an image file, or its `content`, as a viewer would show it.

    If a picture of the size `enough` will do, a large JPEG is decoded at a fraction of its own, which saves memory.
    """
    with _opened(path, content) as image:
        if enough:
            image.draft(None, (max(enough), max(enough)))
        image.load()
        return as_seen(image)


def read_exif(path: Path, wanted: Iterable[int]) -> dict[int, object]:
    """Reads at least these EXIF tags from a picture's header alone. Reading them all would fail on a damaged one."""
    with _opened(path) as image:
        # For a PNG file, the method of its own class would decode all the pixels in case the tags follow them.
        tags = Image.Image.getexif(image)
        return {tag: tags.get(tag) for tag in wanted} | tags.get_ifd(ExifTags.IFD.Exif)


def as_seen(image: Image.Image) -> Image.Image:
    """Gives the image as a viewer shows it: upright, in 8-bit sRGB, and on white where it is transparent."""
    profile = image.info.get("icc_profile")
    # Pillow's exif_transpose also writes the other tags again, which fails on those that a camera got wrong.
    with suppress(LookupError):  # it needs no turn, or the tag is damaged
        image = image.transpose(UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    if image.mode == "F" or image.mode.startswith("I"):  # `convert` would clip these
        values = np.nan_to_num(np.asarray(image))
        white = 65535 if image.mode != "F" or values.max() > 256 else 255 if values.max() > 2 else 1
        image = Image.fromarray((values.clip(0, white) / (white / 255)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Makes the conversion from a colour profile, or none if it is sRGB, damaged, or not for this kind of image."""
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        # A profile's name cannot be trusted, so it is tried on a grid of colours.
        grid = Image.fromarray(np.indices((6, 6, 6), np.uint8).reshape(3, 1, -1).transpose(1, 2, 0) * 51)
        if mode != "RGB" or np.abs(np.asarray(transform.apply(grid), int) - np.asarray(grid)).max() > 2:
            return transform
    return None


def as_jpeg(image: Image.Image, quality: int = 88) -> bytes:
    """Encodes the image's pixels as a JPEG file, without any metadata."""
    buffer = io.BytesIO()
    image.info.clear()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def has_sound_header(path: str, content: bytes) -> bool:
    """Says whether a file with this content starts as an image that tbps can read."""
    with suppress(UnreadableImage), _opened(Path(path), content):
        return True
    return False


# A picture's perceptual hash is 32 bytes that hardly change when it is saved again or resized. They cannot show a face.

PERCEPTUAL_HASH_BYTES = 32
PHASH_BYTES = 8  # it starts with a pHash, which ignores colour. The rest are the mean colours of 4x2 cells
# Copies differ by less than this. No test picture of Market-1501 comes this near to one of its training pictures.
COPY_BITS = 10
COPY_LEVELS = 6
NOISY_LEVELS = 12  # for `matches_hash`. No two people of PETS 2009 come this near
NOISY_SHARE = 0.03
FRAME_BITS = 16
CLOTHES_LEVELS = 35  # between two pictures of one person from one camera
BANDS = 4  # of the body. A person's clothes are a histogram for each
LEVELS = 5  # of each colour in such a histogram


def perceptual_hash(image: Image.Image) -> bytes:
    """Gives the perceptual hash of an RGB image."""
    import imagehash  # a search does without it

    return np.packbits(imagehash.phash(image).hash).tobytes() + _colours(image)


def _colours(image: Image.Image) -> bytes:
    return image.resize((2, 4), Image.Resampling.BOX).tobytes()


def hash_both_ways(image: Image.Image) -> bytes:
    """Gives the perceptual hash of the image, followed by that of its mirror image."""
    return perceptual_hash(image) + perceptual_hash(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))


def hash_rows(hashes: bytes) -> np.ndarray:
    """Turns one perceptual hash, or several in a row, into [hashes, 32] uint8."""
    return np.frombuffer(hashes, np.uint8).reshape(-1, PERCEPTUAL_HASH_BYTES)


def are_copies(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Says for each row whether the two hashes show the same picture. Either side may be a single row."""
    bits = np.bitwise_count(hashes[:, :PHASH_BYTES] ^ others[:, :PHASH_BYTES]).sum(1)
    levels = np.abs(hashes[:, PHASH_BYTES:].astype(np.int16) - others[:, PHASH_BYTES:]).max(1)
    return (bits <= COPY_BITS) & (levels <= COPY_LEVELS)


def matches_hash(known: bytes, image: Image.Image, *, is_frame: bool) -> bool:
    """Says whether the image shows the same as the one with this hash, however poorly it has been encoded since.

    Each bit of a pHash says whether a DCT coefficient exceeds their median. Noise flips only those that lie near the
    median, so a differing bit counts by its distance from that.
    """
    from scipy.fft import dctn

    if np.abs(np.array(list(known[PHASH_BYTES:])) - list(_colours(image))).max() > NOISY_LEVELS:
        return False
    coefficients = dctn(np.asarray(image.convert("L").resize((32, 32), Image.Resampling.LANCZOS)))[:8, :8].ravel()
    margins = (coefficients - np.median(coefficients))[1:]  # the first is only the brightness
    differs = (margins > 0) != np.unpackbits(hash_rows(known)[0, :PHASH_BYTES])[1:]
    is_near = differs.sum() <= FRAME_BITS or not is_frame  # a video offers many chances, so it can be stricter
    return bool(is_near and np.abs(margins[differs]).sum() <= NOISY_SHARE * np.abs(margins).sum())


def are_dressed_alike(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Says for each row whether the two crops have much the same colours from the chest to the knees."""
    ours, theirs = (one[:, PHASH_BYTES:].reshape(-1, 4, 2, 3)[:, 1:3].mean(2) for one in (hashes, others))
    return np.abs(ours - theirs).max((1, 2)) <= CLOTHES_LEVELS


def clothes_histogram(crop: Image.Image) -> np.ndarray:
    """Gives a colour histogram that sums to 1, of the middle of the box, since its sides are mostly background."""
    width, height = crop.size
    middle = crop.resize((8, 8 * BANDS), Image.Resampling.BOX, (0.25 * width, 0, 0.75 * width, height))
    # The square root gives dark clothes, which most people wear, more of the bins.
    levels = np.sqrt(np.asarray(middle).reshape(BANDS, -1, 3) / 255) * (LEVELS - 1)
    shares = (1 - np.abs(levels[..., None] - np.arange(LEVELS))).clip(0)  # each pixel is shared by its nearest bins
    red, green, blue = shares.transpose(2, 0, 1, 3)  # each [bands, pixels, levels]
    counts = ((red[..., None] * green[:, :, None]).reshape(BANDS, -1, LEVELS**2).mT @ blue).flatten()
    return counts / counts.sum()


def pairs_of_copies(hashes: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the rows of `hashes` and of `others` for every pair that shows the same picture."""
    from scipy.spatial import KDTree

    tree = KDTree(hashes[:, PHASH_BYTES:])
    near = tree.sparse_distance_matrix(KDTree(others[:, PHASH_BYTES:]), COPY_LEVELS, p=np.inf, output_type="ndarray")
    near = near[are_copies(hashes[near["i"]], others[near["j"]])]
    return near["i"], near["j"]
