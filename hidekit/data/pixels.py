"""From images to a batch on the device: resizing and augmentation."""

import math
from collections.abc import Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.hardware import send
from hidekit.data.images import Image, central_square, in_workers, resize

_SMALL = 64  # An image up to this side travels as it is, and is resized on the device.
_TOGETHER = 256
_CPU = torch.device("cpu")


class Held(NamedTuple):
    """A task's images on the device. If all are small and alike, they are not yet enlarged."""

    pixels: Tensor  # uint8 [N, 3, side, side]
    aspects: Tensor  # Width over height of what each one shows: [N], on the CPU.


def stack(
    images: Sequence[Image], size: int, device: torch.device = _CPU, crop: float = 1
) -> Tensor:
    """The central `crop` of each image's central square: uint8 [N, 3, size, size]."""
    return _join(_send(images, size, device, crop, whole=False)[0], size, crop)


def hold(images: Sequence[Image], size: int, device: torch.device, whole: bool) -> Held:
    """Each image's central square or, squeezed into a square, the `whole` of it."""
    parts, aspects = _send(images, size, device, 1, whole)
    if len({part.shape[1:] for part, _ in parts}) == 1:
        return Held(torch.cat([part for part, _ in parts]), aspects)
    return Held(_join(parts, size, 1), aspects)


def _join(parts: list[tuple[Tensor, bool]], size: int, crop: float) -> Tensor:
    return torch.cat([resize(part, size, crop) if small else part for part, small in parts])


def _send(
    images: Sequence[Image], size: int, device: torch.device, crop: float, whole: bool
) -> tuple[list[tuple[Tensor, bool]], Tensor]:
    """Where an image is resized depends on that image alone, so neighbours cannot affect it."""

    def prepare(image: Image) -> tuple[np.ndarray, bool, float]:
        array = image.decode() if whole else central_square(image.decode())
        height, width, _ = array.shape
        small = max(height, width) <= _SMALL
        if not small:
            resized = resize(torch.from_numpy(array.copy()).permute(2, 0, 1)[None], size, crop)
            array = resized[0].permute(1, 2, 0).numpy()
        return array, small, width / height

    parts, aspects = [], []
    for (_, small), alike in groupby(in_workers(prepare, images), lambda p: (p[0].shape, p[1])):
        while some := list(islice(alike, _TOGETHER)):
            batch = torch.from_numpy(np.stack([array for array, _, _ in some]))
            parts.append((send(batch, device).permute(0, 3, 1, 2), small))
            aspects += [aspect for _, _, aspect in some]
    return parts, torch.tensor(aspects)


def square_crops(count: int, least: float, flip: bool, random: torch.Generator) -> Tensor:
    """For each image, a square of `least` to all of its side, as an affine map: [N, 2, 3]."""
    zoom, mirror, x, y = torch.rand(4, count, generator=random)
    side = least + (1 - least) * zoom
    return _affine(side, side, x, y, (mirror < 0.5) & flip)


def area_crops(aspects: Tensor, least: float, flip: bool, random: torch.Generator) -> Tensor:
    """As torchvision's `RandomResizedCrop`: the first of ten tries that fits, else the centre."""
    areas, shapes = torch.rand(2, 10, len(aspects), generator=random)
    areas, ratios = least + (1 - least) * areas, (math.log(4 / 3) * (2 * shapes - 1)).exp()
    tries = torch.stack([areas * ratios / aspects, areas / ratios * aspects]).sqrt()
    nearest = aspects.clamp(3 / 4, 4 / 3)
    central = torch.stack([nearest / aspects, aspects / nearest]).clamp(max=1)
    tries = torch.cat([tries, central[:, None]], dim=1)  # [width and height, 11, N]
    first = (tries <= 1).all(0).byte().argmax(0)
    mirror, *places = torch.rand(3, len(aspects), generator=random)
    x, y = (place.where(first < 10, 0.5) for place in places)
    width, height = tries[:, first, torch.arange(len(aspects))]
    return _affine(width, height, x, y, (mirror < 0.5) & flip)


def _affine(width: Tensor, height: Tensor, x: Tensor, y: Tensor, mirror: Tensor) -> Tensor:
    maps = torch.zeros(len(width), 2, 3)
    maps[:, 0, 0], maps[:, 1, 1] = torch.where(mirror, -width, width), height
    maps[:, :, 2] = (2 * torch.stack([x, y], 1) - 1) * (1 - torch.stack([width, height], 1))
    return maps


def warp(pixels: Tensor, maps: Tensor) -> Tensor:
    grid = F.affine_grid(send(maps, pixels.device), list(pixels.shape), align_corners=False)
    # Sample centres can lie half a pixel outside; clamping is border padding on every device.
    edge = 1 - 1 / pixels.shape[-1]
    return F.grid_sample(pixels.float(), grid.clamp(-edge, edge), align_corners=False)
