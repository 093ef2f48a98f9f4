"""Images as handles that are known by their content and decoded only when needed."""

import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image as Pillow
from PIL import ImageOps
from torch import Tensor

from hidekit.errors import HidekitError

File = Path | zipfile.Path
T = TypeVar("T")
_MOST_WORKERS = 16


@dataclass(frozen=True, eq=False)
class Image:
    """One image: a name for people, a hash of its content, and a file or an [H, W, 3] array."""

    name: str
    key: bytes
    source: File | np.ndarray

    @classmethod
    def from_file(cls, file: File) -> "Image":
        return cls(str(file), _key(file.read_bytes()), file)

    @classmethod
    def from_array(cls, array: np.ndarray, name: str) -> "Image":
        return cls(name, _key(str(array.shape).encode() + array.tobytes()), array)

    def decode(self) -> np.ndarray:
        """Upright RGB as uint8 [H, W, 3]."""
        if isinstance(self.source, np.ndarray):
            return self.source
        try:
            return to_rgb(Pillow.open(io.BytesIO(self.source.read_bytes())))
        except Pillow.UnidentifiedImageError as error:
            raise HidekitError(f"{self.name} is not a readable image.") from error
        except (OSError, SyntaxError, ValueError, Pillow.DecompressionBombError) as error:
            raise HidekitError(f"{self.name} is not a readable image ({error}).") from error

    def pixels(self, size: int) -> Tensor:
        """The central square at `size` pixels, as uint8 [3, size, size]."""
        array = self.decode()
        height, width, _ = array.shape
        side = min(height, width)
        top, left = (height - side) // 2, (width - side) // 2
        square = torch.tensor(array[top : top + side, left : left + side].copy())
        batch = square.permute(2, 0, 1)[None]
        return F.interpolate(batch, size=size, mode="bicubic", antialias=True)[0]


def _key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def to_rgb(picture: Pillow.Image) -> np.ndarray:
    """A picture as a viewer shows it: upright, 8 bits deep, and on white where transparent."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):  # Pillow's own conversion would clip, not scale.
        picture = Pillow.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Pillow.new("RGBA", picture.size, "white")
        picture = Pillow.alpha_composite(white, picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB"))


def in_workers(work: Callable[[Image], T], images: Sequence[Image]) -> Iterator[T]:
    """`work` on each image, in order. A worker holds one decoded file at a time."""
    if all(isinstance(image.source, np.ndarray) for image in images):
        yield from map(work, images)
        return
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_WORKERS)) as workers:
        yield from workers.map(work, images)


def stack(images: Sequence[Image], size: int) -> Tensor:
    """uint8 [N, 3, size, size]. Each image is resized alone, so neighbours cannot affect it."""
    return torch.stack(list(in_workers(lambda image: image.pixels(size), images)))


def augment(pixels: Tensor, min_side: float, flip: bool, generator: torch.Generator) -> Tensor:
    """Give each image its own square crop, of `min_side` to all of its side, and its own flip."""
    if min_side == 1 and not flip:
        return pixels
    zoom, mirror, x, y = torch.rand(4, len(pixels), generator=generator)
    side = min_side + (1 - min_side) * zoom
    transform = torch.zeros(len(pixels), 2, 3)
    transform[:, 0, 0] = torch.where((mirror < 0.5) & flip, -side, side)
    transform[:, 1, 1] = side
    transform[:, :, 2] = (2 * torch.stack([x, y], 1) - 1) * (1 - side)[:, None]
    transform = transform.to(pixels.device, non_blocking=True)
    grid = F.affine_grid(transform, list(pixels.shape), align_corners=False)
    # Sample centres can lie half a pixel outside; clamping is border padding on every device.
    edge = 1 - 1 / pixels.shape[-1]
    return F.grid_sample(pixels.float(), grid.clamp(-edge, edge), align_corners=False)
