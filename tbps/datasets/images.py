"""Opens image files, and says what is wrong with them."""

import io
import posixpath
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tbps import limits
from tbps.datasets.records import Fault
from tbps.errors import UnreadableImage, first_line
from tbps.utils.logs import progress

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif")
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = UnreadableImage(f"The image {path} exceeds the limit of {limits.IMAGE_PIXELS:,} pixels. Shrink it.")
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnreadableImage:
        raise
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        reason = "the file is empty" if path.is_file() and not path.stat().st_size else first_line(error)
        raise UnreadableImage(f"Cannot read the image {path}: {reason}. Replace the file, or leave it out.") from None


def load_image(path: Path) -> Image.Image:
    """Decodes an image file, as a viewer would show it."""
    with _opened(path) as image:
        image.load()
        return as_seen(image)


def as_seen(image: Image.Image) -> Image.Image:
    """The image as a viewer shows it: upright, in 8-bit RGB, and on white where it is transparent."""
    if image.getexif():
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits: `convert` would clip them
        image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def jpeg(path: Path, box: tuple[int, int]) -> bytes:
    """The image, shrunk to fit `box`. Only its pixels are passed on."""
    image, buffer = load_image(path), io.BytesIO()
    image.thumbnail(box)
    image.info.clear()
    image.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def image_faults(root: Path, paths: Sequence[str], *, decode: bool = False) -> list[Fault]:
    """Missing and unreadable images. Without `decode`, only the headers are read."""
    missing: dict[str, list[str]] = defaultdict(list)
    faults = []
    for path in progress(paths, "Checking images"):
        if not (file := root / path).is_file():
            missing[posixpath.dirname(path)].append(path)
            continue
        try:
            with _opened(file) as image:
                if decode:
                    image.load()
        except UnreadableImage as error:
            faults.append(Fault("unreadable_image", str(error)))
    if missing:
        folders = sorted(missing, key=lambda folder: -len(missing[folder]))
        counts = [f"{len(missing[name]):,} in {root / name} (such as {missing[name][0]})" for name in folders[:20]]
        if len(folders) > 20:
            counts.append(f"more in {len(folders) - 20:,} other folders")
        message = (
            f"{sum(map(len, missing.values())):,} of {len(paths):,} images are missing: {'; '.join(counts)}. "
            "Restore them, or point --image_dir at the folder that the paths start from."
        )
        faults.insert(0, Fault("missing_images", message))
    return faults
