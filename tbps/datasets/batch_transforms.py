"""Colour changes and blur for a whole batch on its device. A loader's worker only draws their random numbers.

Per image in a worker, these would take several times as long as everything else that a pair needs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision import transforms

BLUR_SIZE = 13
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)  # as torchvision's ColorJitter numbers them


def draw_distortion() -> Tensor:
    """SimCLR's distortion of one image, as 15 numbers for `distort`.

    With a chance of 0.8, brightness, contrast, saturation and hue change in a random order. The first three are all
    blends, so they fill three slots before the hue and three after it, each a kind and a factor. Then follow the
    hue's shift, 1 for grey (chance 0.2), and the blur's sigma (chance 0.5, else 0).
    """
    slots, shift = [[BRIGHTNESS, 1.0] for _ in range(6)], 0.0
    if torch.rand(1) <= 0.8:
        order, *amounts = transforms.ColorJitter.get_params([0.6, 1.4], [0.6, 1.4], [0.6, 1.4], [-0.1, 0.1])
        kinds = order.tolist()
        before, after = kinds[: kinds.index(HUE)], kinds[kinds.index(HUE) + 1 :]
        for slot, kind in (*enumerate(before), *enumerate(after, 3)):
            slots[slot] = [kind, amounts[kind]]
        shift = amounts[HUE]
    grey = float(torch.rand(1) < 0.2)
    sigma = transforms.GaussianBlur.get_params(0.1, 2) if torch.rand(1) <= 0.5 else 0.0
    return torch.tensor([*(number for slot in slots for number in slot), shift, grey, sigma])


@torch.no_grad()
def distort(pixels: Tensor, draws: Tensor) -> Tensor:
    """8-bit pixels [B, 3, H, W], each changed as its row of `draws` [B, 15] says."""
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
    """Brightness moves away from black, contrast from the image's mean grey, and saturation from its grey version."""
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
    """A separable Gaussian with mirrored edges. Each channel of each image is its own group of one convolution."""
    reach = BLUR_SIZE // 2
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernels = (-0.5 * (offsets / sigma.clamp_min(1e-3)[:, None]).square()).softmax(1).repeat_interleave(3, dim=0)
    channels = F.pad(images, (reach,) * 4, mode="reflect").flatten(0, 1)[None]
    channels = F.conv2d(channels, kernels[:, None, :, None], groups=len(kernels))
    return F.conv2d(channels, kernels[:, None, None, :], groups=len(kernels)).reshape(images.shape)
