"""Images as handles that are known by their content and decoded only when needed."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image as Pillow
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.data.decoding import Ambiguous, decode_file

File = Path | zipfile.Path
T = TypeVar("T")
_MOST_WORKERS = 16


@dataclass(frozen=True, eq=False)
class Image:
    """One image: a name for people, and a file or a uint8 array of [H, W, 3]."""

    name: str
    source: File | np.ndarray

    @classmethod
    def from_file(cls, file: File) -> "Image":
        return cls(str(file), file)

    @cached_property
    def key(self) -> bytes:
        """A hash of the content, as it was when this was first asked for."""
        return _key(self._content())

    def decode(self) -> np.ndarray:
        """Upright RGB as uint8 [H, W, 3]."""
        if isinstance(self.source, np.ndarray):
            return self.source
        content = self._content()
        if self.key != _key(content):
            raise HidekitError(f"{self.name} changed while it was in use; start again.")
        try:
            return decode_file(content)
        except Ambiguous as error:
            raise Ambiguous(error.cause, self.name) from error
        except Pillow.UnidentifiedImageError as error:
            raise HidekitError(f"{self.name} is not a readable image.") from error
        except Exception as error:  # Each decoder has errors of its own.
            raise HidekitError(f"{self.name} is not a readable image ({error}).") from error

    def pixels(self, size: int) -> Tensor:
        """The central square at `size` pixels, as uint8 [3, size, size]."""
        square = torch.from_numpy(central_square(self.decode()).copy())
        return resize(square.permute(2, 0, 1)[None], size)[0]

    def _content(self) -> bytes:
        if isinstance(self.source, np.ndarray):
            return str(self.source.shape).encode() + self.source.tobytes()
        try:
            return self.source.read_bytes()
        except (OSError, zipfile.BadZipFile, zlib.error) as error:
            raise HidekitError(f"Could not read {self.name} ({error}).") from error


def _key(content: bytes) -> bytes:
    if content.startswith((b"P2", b"P5", b"Pf", b"II", b"MM")):  # PGM, PFM and TIFF.
        # The first release clipped these depths. Its features and runs of them must not be found.
        with suppress(Exception):
            if Pillow.open(io.BytesIO(content)).mode in ("I", "F"):
                content += b"deep"
    return hashlib.sha256(content).digest()[:16]


def central_square(array: np.ndarray) -> np.ndarray:
    side = min(array.shape[:2])
    top, left = ((length - side) // 2 for length in array.shape[:2])
    return array[top : top + side, left : left + side]


def centre(pixels: Tensor, side: int) -> Tensor:
    top, left = ((length - side) // 2 for length in pixels.shape[2:])
    return pixels[..., top : top + side, left : left + side]


def resize(pixels: Tensor, size: int, crop: float = 1) -> Tensor:
    """The central `crop` of [N, 3, H, W] with values from 0 to 255, at `size` pixels."""
    larger, kind = round(size / crop), pixels.dtype
    if pixels.shape[2:] != (larger, larger):
        exact = pixels if pixels.is_cpu else pixels.float()  # Only the CPU resizes integers.
        pixels = F.interpolate(exact, size=larger, mode="bicubic", antialias=True)
        pixels = pixels.clamp(0, 255) if pixels.is_floating_point() else pixels
        pixels = pixels if pixels.dtype == kind else pixels.round().to(kind)
    return centre(pixels, size).contiguous()


def in_workers(work: Callable[[Image], T], images: Sequence[Image]) -> Iterator[T]:
    """`work` on each image, in order. A worker holds one decoded file at a time."""
    if all(isinstance(image.source, np.ndarray) for image in images):
        yield from map(work, images)
        return
    with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_WORKERS)) as workers:
        yield from workers.map(work, images)
