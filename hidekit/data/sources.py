"""Data sets by name or path."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hidekit.data import cifar, photographs, small
from hidekit.data.folders import Classes, read_folder
from hidekit.errors import HidekitError


class Source(NamedTuple):
    read: Callable[[], tuple[Classes, Classes | None]]
    # For estimates of time, before anything is downloaded.
    classes: int
    train: int
    test: int


SOURCES = {
    "digits": Source(small.digits, 10, 1_438, 359),
    "cifar100": Source(lambda: _at(cifar.locate()), 100, 50_000, 10_000),
    "imagenet-r": Source(photographs.imagenet_r, 200, 24_000, 6_000),
    "cub200": Source(photographs.cub200, 200, 5_994, 5_794),
    "svhn": Source(small.svhn, 10, 73_257, 26_032),
    "mnist": Source(small.mnist, 10, 60_000, 10_000),
    "cifar10": Source(small.cifar10, 10, 50_000, 10_000),
    "notmnist": Source(small.notmnist, 10, 16_900, 1_900),
    "fashion-mnist": Source(small.fashion_mnist, 10, 60_000, 10_000),
}
_FIVE = ["svhn", "mnist", "cifar10", "notmnist", "fashion-mnist"]
NAMES = (*SOURCES, "five-datasets")


def parts(data: str) -> list[str]:
    """The data sets that `data` joins, such as `digits+mnist`, or itself alone."""
    joined = _FIVE if data == "five-datasets" else data.split("+")
    return joined if all(part in SOURCES for part in joined) else [data]


def is_users_own(data: str) -> bool:
    """Whether `data` is a folder or zip of the user's, to which no scale's limit applies."""
    path = Path(data)
    named = parts(data)[0] in SOURCES
    return not (named or cifar.is_official(path) or photographs.cub_folder(path))


def read(data: str) -> tuple[Classes, Classes | None]:
    """The training images, and the test images if the data set has its own."""
    if data in SOURCES:
        return SOURCES[data].read()
    if not Path(data).exists():
        raise HidekitError(
            f"Unknown data {data!r}; choose from: {', '.join(NAMES)}, or an existing folder or zip."
        )
    return _at(Path(data))


def _at(path: Path) -> tuple[Classes, Classes | None]:
    if cifar.is_official(path):
        return cifar.read_official(path)
    cub = photographs.cub_folder(path)
    return photographs.read_cub(cub) if cub else read_folder(path)
