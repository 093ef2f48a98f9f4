"""Data sets by name or path."""

from pathlib import Path

import numpy as np

from hidekit.data import cifar
from hidekit.data.folders import Classes, read_folder
from hidekit.data.images import Image
from hidekit.errors import HidekitError

NAMES = ("digits", "cifar100")


def is_users_own(data: str) -> bool:
    """Whether `data` is a folder or zip of the user's, to which no scale's limit applies."""
    return data not in NAMES and not cifar.is_official(Path(data))


def read(data: str) -> tuple[Classes, Classes | None]:
    """The training images, and the test images if the data set has its own."""
    if data == "digits":
        return _digits(), None
    path = cifar.locate() if data == "cifar100" else Path(data)
    if not path.exists():
        raise HidekitError(
            f"Unknown data {data!r}; choose from: {', '.join(NAMES)}, or an existing folder or zip."
        )
    return cifar.read_official(path) if cifar.is_official(path) else read_folder(path)


def _digits() -> Classes:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.round(digits.images * (255 / 16)).astype(np.uint8)
    classes: Classes = {str(digit): [] for digit in range(10)}
    for row, digit in enumerate(digits.target):
        classes[str(digit)].append(Image.from_array(np.dstack([grey[row]] * 3), f"digit-{row}"))
    return classes
