"""From crops that nobody has labelled to captions, and to a model that is better on their cameras."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # --help reads this module
    from PIL import Image

DEFAULT_CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
CAPTIONS_EACH = 4


class Captioner(Protocol):
    """Anything that describes images."""

    name: str  # stands in the file, so it names no folder of this machine
    batch_size: int

    def describe(self, images: Sequence["Image.Image"], count: int, seed: int) -> list[list[str]]:
        """For each image, up to `count` captions. The same seed gives the same ones."""
        ...
