"""One pass over a data set's decoded images, before anything is trained on them."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from hidekit.core import progress
from hidekit.core.errors import HidekitError, listing
from hidekit.data.decoding import Ambiguous
from hidekit.data.images import Image, in_workers

_FAINT = 16  # An image is nearly black or white if all of it is this close to that.
_EXAMPLES = 3


class _Pixels(NamedTuple):
    """What the checks need of one decoded image."""

    digest: bytes
    least: int
    most: int


def check_images(train: list[Image], test: list[Image]) -> dict[str, Any]:
    """Refuse images that cannot be used, and find the test images that copy training images.

    The result has their `count`, the number of test images that it is `of`, and `examples`.
    """
    pixels, errors = _decode(train + test)
    if errors:
        raise HidekitError(" ".join(_sentences(errors)))
    _check_brightness("training", [pixels[image] for image in train])
    _check_brightness("test", [pixels[image] for image in test])
    trained = {pixels[image].digest: image for image in train}
    copies = [image for image in test if pixels[image].digest in trained]
    examples = [
        f"{_short_name(copy)} = {_short_name(trained[pixels[copy].digest])}"
        for copy in copies[:_EXAMPLES]
    ]
    return {"count": len(copies), "of": len(test), "examples": examples}


def describe_copies(copies: Mapping[str, Any] | None) -> str:
    """A sentence on the result of `check_images`, or nothing if there are no copies."""
    if not copies or not copies["count"]:
        return ""
    return (
        f"{copies['count']} of {copies['of']} test images are copies of training images, so "
        f"accuracy may be too high. For example, {', '.join(copies['examples'])}."
    )


def unreadable(images: list[Image]) -> list[str]:
    """Sentences that name the images that cannot be decoded."""
    return _sentences(_decode(images)[1])


def _decode(images: list[Image]) -> tuple[dict[Image, _Pixels], list[HidekitError]]:
    pixels, errors = {}, []
    for image, result in zip(images, in_workers(_look_at, images), strict=True):
        progress.advance("checking images", 0)
        if isinstance(result, HidekitError):
            errors.append(result)
        else:
            pixels[image] = result
    return pixels, errors


def _look_at(image: Image) -> _Pixels | HidekitError:
    try:
        array = image.decode()
    except Ambiguous as error:  # A new error, since a traceback would hold on to the pixels.
        return Ambiguous(error.cause, error.name)
    except HidekitError as error:
        return HidekitError(str(error))
    digest = hashlib.sha256(str(array.shape).encode() + array.tobytes()).digest()
    return _Pixels(digest, int(array.min()), int(array.max()))


def _sentences(errors: list[HidekitError]) -> list[str]:
    """One for each damaged file, and one for all the files that are ambiguous in the same way."""
    sentences = []
    by_cause: dict[str, list[Ambiguous]] = {}
    for error in errors:
        if isinstance(error, Ambiguous):
            without_numbers = re.sub(r"-?\d[\d.e+-]*", "", error.cause)
            by_cause.setdefault(without_numbers, []).append(error)
        else:
            sentences.append(str(error))
    for first, *others in by_cause.values():
        sentences.append(str(first))
        if others:
            names = listing((error.name for error in others), _EXAMPLES)
            sentences.append(f"The same goes for {names}.")
    return sentences


def _check_brightness(split: str, images: list[_Pixels]) -> None:
    """A wrong range leaves no other trace once an image has been converted to 8 bits."""
    counts = {
        "black": sum(image.most <= _FAINT for image in images),
        "white": sum(image.least >= 255 - _FAINT for image in images),
    }
    for colour, count in counts.items():
        if count > len(images) / 2:
            raise HidekitError(
                f"{count} of {len(images)} {split} images are nearly {colour} all over. Their "
                "values may have another range than their type implies, or a band such as "
                "infrared may have been taken for transparency; save them as RGB from 0 to 255."
            )


def _short_name(image: Image) -> str:
    """Its split, class and name. A record may be shared, so it holds no whole path."""
    return "/".join(PurePath(image.name).parts[-3:])
