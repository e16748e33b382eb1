"""Augmentation. Images stay 8-bit until they reach the device, where the model normalises them."""

import inspect
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import functional, v2

from tbps.settings import ENTRIES, Settings
from tbps.utils import UserError


class Statistics(NamedTuple):
    """The mean and deviation of each colour that a network expects, for pixels from 0 to 1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


IMAGENET = Statistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
to_pixels: Callable[[Image.Image], Tensor] = functional.pil_to_tensor  # gives [3, H, W] uint8


def resize(image: Image.Image, size: Sequence[int]) -> Image.Image:
    """Stretches an image to `size`, which is height and width."""
    return image.resize((size[1], size[0]), Image.Resampling.BILINEAR)


def normalised(image: Image.Image) -> torch.Tensor:
    """Turns an image into floats, normalised with ImageNet's statistics."""
    return functional.normalize(functional.to_tensor(image), *IMAGENET)


def training_transform(settings: Settings, statistics: Statistics) -> Callable[[Image.Image], torch.Tensor]:
    """Makes the function that turns an image of any size into augmented pixels."""
    size = settings.training_size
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
    for name in settings.augment:
        if entry := ENTRIES.get(f"augmentation {name}"):
            asked = {"settings": settings} if "settings" in inspect.signature(entry.value).parameters else {}
            steps.append((name, partial(_own_augmentation, name, partial(entry.value, **asked))))
    return transforms.Compose([step for name, step in steps if name is None or name in settings.augment])


def _own_augmentation(name: str, augment: Callable[[Tensor], object], pixels: Tensor) -> Tensor:
    np.random.seed(random.getrandbits(32))  # as PyTorch's and Python's generators are, so that resuming stays exact
    found = augment(pixels)
    if not isinstance(found, Tensor) or (found.dtype, found.shape) != (pixels.dtype, pixels.shape):
        raise UserError(f"The augmentation {name!r} must return a uint8 tensor of the shape {list(pixels.shape)}.")
    return found


def random_resized_crop(pixels: torch.Tensor, size: Sequence[int], least_area: float) -> torch.Tensor:
    """Scales a random part, of roughly the shape of `size`, to that size. PyTorch does this faster than Pillow."""
    aspect = size[1] / size[0]
    box = transforms.RandomResizedCrop.get_params(pixels, [least_area, 1], [aspect * 3 / 4, aspect * 4 / 3])
    part = v2.functional.crop(pixels, *box)[None].contiguous(memory_format=torch.channels_last)  # for the fast kernel
    return v2.functional.resize(part, list(size))[0]


def _tbps_clip_pool(size: Sequence[int]) -> Callable[[torch.Tensor], torch.Tensor]:
    return transforms.RandomChoice(
        [
            transforms.Compose([torch.Tensor.contiguous, v2.ColorJitter(0.1, 0.1, 0.1)]),  # twice as fast in planes
            # Pillow rotates an 8-bit image ten times as fast as the tensor version, which works in floats.
            transforms.Compose([functional.to_pil_image, transforms.RandomRotation(15), to_pixels]),
            partial(random_resized_crop, size=size, least_area=0.9),
            transforms.RandomGrayscale(0.1),
            transforms.RandomHorizontalFlip(),
            transforms.RandomErasing(scale=(0.1, 0.2)),
        ]
    )


def augment_caption(caption: str, paraphrase: str, back_translation: float, word_dropout: float) -> str:
    """Swaps the caption for its paraphrase, and drops each word, with the given chances."""
    if paraphrase and random.random() < back_translation:
        caption = paraphrase
    if not word_dropout or not (words := caption.split()):
        return caption
    return " ".join([word for word in words if random.random() >= word_dropout] or [random.choice(words)])


# Colour changes and blur for a whole batch on its device. A loader's worker only draws their random numbers.
# Per image in a worker, these would take several times as long as everything else that a pair needs.

BLUR_SIZE = 13
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # as torchvision's ColorJitter numbers them


def draw_distortion() -> Tensor:
    """Draws SimCLR's distortion of one image, as 15 numbers for `distort`.

    With a chance of 0.8, brightness, contrast, saturation and hue change in a random order. The first three are all
    blends, so they fill three slots before the hue and three after it, each a kind and a factor. Then follow the
    hue's shift, 1 for grey (chance 0.2), and the blur's sigma (chance 0.5, else 0).
    """
    slots = [[BRIGHTNESS, 1.0] for _ in range(6)]
    shift = 0.0
    if torch.rand(1) <= 0.8:
        order, *amounts = transforms.ColorJitter.get_params([0.6, 1.4], [0.6, 1.4], [0.6, 1.4], [-0.1, 0.1])
        kinds = order.tolist()
        hue_place = kinds.index(HUE)
        for slot, kind in (*enumerate(kinds[:hue_place]), *enumerate(kinds[hue_place + 1 :], 3)):
            slots[slot] = [kind, amounts[kind]]
        shift = amounts[HUE]
    grey = float(torch.rand(1) < 0.2)
    sigma = transforms.GaussianBlur.get_params(0.1, 2) if torch.rand(1) <= 0.5 else 0.0
    return torch.tensor([*(number for slot in slots for number in slot), shift, grey, sigma])


@torch.no_grad()
def distort(pixels: Tensor, draws: Tensor) -> Tensor:
    """Changes each image of 8-bit `pixels` [B, 3, H, W] as its row of `draws` [B, 15] says."""
    *slots, shift, grey, sigma = draws.T[..., None, None, None]
    blends = list(zip(slots[::2], slots[1::2], strict=True))
    with torch.autocast(pixels.device.type, enabled=False):
        images = pixels / 255
        for kind, factor in blends[:3]:
            images = _blend(images, kind, factor)
        images = _shift_hue(images, shift)
        for kind, factor in blends[3:]:
            images = _blend(images, kind, factor)
        images = _blur(images.lerp(_luma(images), grey), sigma.flatten())
    return (255 * images).round().to(torch.uint8)


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def _blend(images: Tensor, kind: Tensor, factor: Tensor) -> Tensor:
    """Moves each image away from black (brightness), its mean grey (contrast), or its grey version (saturation)."""
    luma = _luma(images)
    origin = torch.where(kind == CONTRAST, luma.mean((2, 3), keepdim=True), luma).where(kind != BRIGHTNESS, 0)
    return origin.lerp(images, factor).clamp_(0, 1)


def _shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    scaled = torch.where(green == value, 2 * chroma + blue - red, 4 * chroma + red - green)
    hue = torch.where(red == value, green - blue, scaled) / chroma.clamp_min(1e-8) + 6 * shift  # in sixths of a turn
    angle = torch.cat([hue + 5, hue + 3, hue + 1], dim=1) % 6
    return value - chroma * torch.minimum(angle, 4 - angle).clamp_(0, 1)


def _blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Applies a separable Gaussian with mirrored edges. Each channel of each image is a group of one convolution."""
    reach = BLUR_SIZE // 2
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigma.clamp_min(1e-3)[:, None]).square()).softmax(1).repeat_interleave(3, dim=0)
    channels = F.pad(images, (reach,) * 4, mode="reflect").flatten(0, 1)[None]
    channels = F.conv2d(channels, kernels[:, None, :, None], groups=len(kernels))
    return F.conv2d(channels, kernels[:, None, None, :], groups=len(kernels)).reshape(images.shape)
