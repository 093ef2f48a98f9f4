"""From a file's bytes or an array to 8-bit RGB. What could be read in two ways is refused."""

import io
import logging
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image as Pillow
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

from hidekit.core.errors import HidekitError

pillow_heif.register_heif_opener()
# Pillow logs a line for each TIFF with too many bands. Our one message says the same.
logging.getLogger("PIL.TiffImagePlugin").addHandler(logging.NullHandler())

OVERSHOOT = 0.3  # How far bicubic resizing can carry a fraction beyond 0 or 1, at a sharp edge.
_UPRIGHT = {  # By EXIF orientation.
    2: Pillow.Transpose.FLIP_LEFT_RIGHT,
    3: Pillow.Transpose.ROTATE_180,
    4: Pillow.Transpose.FLIP_TOP_BOTTOM,
    5: Pillow.Transpose.TRANSPOSE,
    6: Pillow.Transpose.ROTATE_270,
    7: Pillow.Transpose.TRANSVERSE,
    8: Pillow.Transpose.ROTATE_90,
}
_CHOOSE_BANDS = "save the three bands that are to be red, green and blue"


class Ambiguous(HidekitError):
    """An intact image whose values do not say what it should look like."""

    def __init__(self, cause: str, name: str = "An image") -> None:
        super().__init__(cause, name)
        self.cause, self.name = cause, name

    def __str__(self) -> str:
        return f"{self.name} cannot be read: {self.cause}."


def decode_file(content: bytes) -> np.ndarray:
    """A file's picture, as uint8 [H, W, 3]."""
    if content.startswith(tuple(PREFIXES)):
        _check_tiff_bands(content)
    picture = Pillow.open(io.BytesIO(content))
    if picture.format == "TIFF":
        _check_tiff_pages(picture)
    return to_rgb(picture)


def _check_tiff_bands(content: bytes) -> None:
    """Pillow would fail on these without a cause, or read the first band alone."""
    big = content[2:4] in (b"+\0", b"\0+")
    tags, file = ImageFileDirectory_v2(content[: 16 if big else 8]), io.BytesIO(content)
    file.seek(tags.next)
    tags.load(file)
    bands = tags.get(Tag.SamplesPerPixel, 1)
    colours_named = tags.get(Tag.PhotometricInterpretation, 0) > 1  # 0 and 1 are grey.
    if bands > (4 if colours_named else 2):
        raise Ambiguous(f"it has {bands} bands, and no colours for them; {_CHOOSE_BANDS}")
    bits = max(tags.get(Tag.BitsPerSample, (1,)))
    if bands > 1 and bits > 16:
        raise Ambiguous(f"it has {bands} bands of {bits} bits; save it with 8 bits a band")


def _check_tiff_pages(picture: Any) -> None:
    """Smaller pages are previews. Pages of one size are bands, slices or frames."""
    if picture.is_animated:
        size = picture.size
        picture.seek(1)
        if picture.size == size:
            raise Ambiguous(
                f"it has {picture.n_frames} pages; save each as an image or, if they are bands, "
                f"{_CHOOSE_BANDS}"
            )
        picture.seek(0)


def decode_array(values: np.ndarray) -> np.ndarray:
    """[H, W], [H, W, channels] or [channels, H, W], as uint8 [H, W, 3]."""
    if values.ndim == 3:
        first, last = values.shape[0], values.shape[2]
        if first > 4 and last > 4:
            raise Ambiguous(f"its shape, {list(values.shape)}, has too many bands; {_CHOOSE_BANDS}")
        if first in (1, 3) and last in (2, 4):
            raise Ambiguous(f"its shape, {list(values.shape)}, may have channels first or last")
        if last > 4:
            values = values.transpose(1, 2, 0)
        if values.shape[2] == 1:
            values = values[..., 0]
    return to_rgb(Pillow.fromarray(as_uint8(values)))


def to_rgb(picture: Pillow.Image) -> np.ndarray:
    """A picture as a viewer shows it: upright, 8 bits deep, and on white where transparent."""
    sixteen_bits = _has_sixteen_bits(picture)
    picture.load()
    turn = None
    with suppress(Exception):  # Viewers show a picture whatever is wrong with its EXIF.
        turn = _UPRIGHT.get(picture.getexif()[Tag.Orientation])
    if picture.mode[0] in "IF":  # Pillow's own conversion would clip, not scale.
        picture = Pillow.fromarray(_eight_bits(picture))
    if sixteen_bits and np.asarray(picture.convert("RGB")).max() < 16:
        raise Ambiguous(
            "it uses at most 12 of its 16 bits, so it would be nearly black; "
            "scale its values to the whole range, or to 8 bits"
        )
    if picture.mode in ("RGBA", "LA") and picture.format in ("TIFF", None):  # None is an array's.
        _check_transparency(picture)
    if turn is not None:
        picture = picture.transpose(turn)
    if picture.has_transparency_data:
        white = Pillow.new("RGBA", picture.size, "white")
        picture = Pillow.alpha_composite(white, picture.convert("RGBA"))
    return np.asarray(picture.convert("RGB"))


def _has_sixteen_bits(picture: Pillow.Image) -> bool:
    """Pillow cuts colours to 8 bits as it loads them. Until then, its tiles tell the depth."""
    layouts = [str(tile.args) for tile in getattr(picture, "tile", ())]
    return picture.mode.startswith("I;16") or any(re.search(";16[BLN]", s) for s in layouts)


def _eight_bits(picture: Any) -> np.ndarray:
    values = np.asarray(picture)
    if picture.mode.startswith("I;16") or (picture.mode, picture.format) == ("I", "PPM"):
        bits = picture.tag_v2[Tag.BitsPerSample][0] if picture.format == "TIFF" else 16
        return (values >> (bits - 8)).astype(np.uint8)
    return as_uint8(values)


def _check_transparency(picture: Pillow.Image) -> None:
    """Real transparency leaves something opaque. A measured band is in between nearly all over."""
    counts = np.array(picture.getchannel("A").histogram())
    shares = counts / counts.sum()
    if shares[255] < 0.01 and shares[0] < 0.5 and shares.max() < 1:
        raise Ambiguous(
            "its last band may be transparency, which would fade all of it, or a measurement "
            f"such as infrared or depth; {_CHOOSE_BANDS}"
        )


def as_uint8(values: np.ndarray) -> np.ndarray:
    """Fractions from 0 to 1, or whole numbers from 0 to 255. No other range says what is white."""
    least, most = values.min(), values.max()
    if values.dtype.kind in "fb" and least >= -OVERSHOOT and most <= 1 + OVERSHOOT:
        return np.round((255.0 * values).clip(0, 255)).astype(np.uint8)
    if not (0 <= least <= most <= 255 and np.array_equal(values, values.round())):
        raise Ambiguous(
            f"its {values.dtype} values run from {least:g} to {most:g}, so white is ambiguous; "
            "scale them to 0–1 or to whole numbers up to 255, without normalising"
        )
    return values.astype(np.uint8, copy=False)
