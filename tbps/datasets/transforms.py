"""Augmentation. Images stay 8-bit until they reach the device, where the model normalises them."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional, v2

from tbps.settings import Settings


class Statistics(NamedTuple):
    """The mean and deviation of each colour that a network expects, for pixels from 0 to 1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def resize(image: Image.Image, size: Sequence[int], resample: int = Image.Resampling.BILINEAR) -> Image.Image:
    """Stretches an image to `size`, which is height and width."""
    return image.resize((size[1], size[0]), resample)


def to_pixels(image: Image.Image) -> torch.Tensor:
    """An image as a tensor, [3, H, W] uint8."""
    return functional.pil_to_tensor(image)


def normalised(image: Image.Image) -> torch.Tensor:
    """An image as floats, normalised with ImageNet's statistics."""
    return functional.normalize(functional.to_tensor(image), *IMAGENET)


def training_transform(settings: Settings, statistics: Statistics) -> Callable[[Image.Image], torch.Tensor]:
    """From an image of any size to augmented pixels."""
    size, names = settings.training_size, settings.augment
    # IRRA erases with the mean's values after normalising; this is that colour before.
    colour = tuple(round(255 * (mean * std + mean)) for mean, std in zip(*statistics, strict=True))
    steps = [
        (None, transforms.Resize(size)),
        ("flip", transforms.RandomHorizontalFlip()),
        ("jitter", transforms.ColorJitter(0.2, 0.2, 0.2)),
        ("crop", transforms.RandomCrop(size, padding=max(1, round(10 * min(size) / 128)))),
        (None, to_pixels),
        ("erase", transforms.RandomErasing(scale=(0.02, settings.erase_area), value=colour)),
        ("pool", transforms.Compose([_tbps_clip_pool(size)] * 2)),
    ]
    return transforms.Compose([step for name, step in steps if name is None or name in names])


def random_resized_crop(pixels: torch.Tensor, size: Sequence[int], least_area: float) -> torch.Tensor:
    """A random part, of roughly the shape of `size`, scaled to that size. PyTorch does this faster than Pillow."""
    aspect = size[1] / size[0]
    box = transforms.RandomResizedCrop.get_params(pixels, [least_area, 1], [aspect * 3 / 4, aspect * 4 / 3])
    part = v2.functional.crop(pixels, *box)[None].contiguous(memory_format=torch.channels_last)  # for the fast kernel
    return v2.functional.resize(part, list(size))[0]


def _tbps_clip_pool(size: Sequence[int]) -> Callable[[torch.Tensor], torch.Tensor]:
    return transforms.RandomChoice(
        [
            transforms.Compose([torch.Tensor.contiguous, v2.ColorJitter(0.1, 0.1, 0.1)]),  # twice as fast in planes
            _in_pillow(transforms.RandomRotation(15)),
            partial(random_resized_crop, size=size, least_area=0.9),
            transforms.RandomGrayscale(0.1),
            transforms.RandomHorizontalFlip(),
            transforms.RandomErasing(scale=(0.1, 0.2)),
        ]
    )


def _in_pillow(transform: Callable[[Image.Image], Image.Image]) -> Callable[[torch.Tensor], torch.Tensor]:
    """Pillow rotates an 8-bit image ten times as fast as the tensor version, which works in floats."""
    return transforms.Compose([functional.to_pil_image, transform, to_pixels])


def augment_caption(caption: str, paraphrase: str, back_translation: float, word_dropout: float) -> str:
    """Swaps the caption for its paraphrase, and drops each word, with the given chances."""
    if paraphrase and random.random() < back_translation:
        caption = paraphrase
    if not word_dropout or not (words := caption.split()):
        return caption
    return " ".join([word for word in words if random.random() >= word_dropout] or [random.choice(words)])
