"""Data sets by name or path."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from hidekit.core.errors import Absent, HidekitError
from hidekit.data import arrays, cifar, domains, photographs, small
from hidekit.data.folders import Classes, domain_folders, read_domains, read_folder


class Source(NamedTuple):
    read: Callable[[], tuple[Classes, Classes | None]]
    # For estimates of time, before anything is downloaded.
    classes: int
    train: int
    test: int
    domains: int = 0


def _superclasses() -> tuple[Classes, Classes | None]:
    train, test = _at(cifar.locate())
    return domains.superclasses(train), test and domains.superclasses(test)


def _rotated_digits() -> tuple[Classes, None]:
    return domains.rotated(small.digits()[0]), None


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
    "eurosat": Source(photographs.eurosat, 10, 21_600, 5_400),
    "resisc45": Source(photographs.resisc45, 45, 25_200, 6_300),
    "imagenet100": Source(photographs.imagenet100, 100, 129_000, 5_000),
    "cifar100-superclasses": Source(_superclasses, 100, 50_000, 10_000, domains=5),
    "pacs": Source(photographs.pacs, 28, 7_993, 1_998, domains=4),
    "rotated-digits": Source(_rotated_digits, 40, 1_438, 359, domains=len(domains.ANGLES)),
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


def count_domains(data: str, by_domain: bool) -> int:
    """A named data set's domains or, if it is to be read `by_domain`, a folder's."""
    if data in SOURCES:
        return SOURCES[data].domains
    return len(domain_folders(Path(data))) if by_domain and Path(data).exists() else 0


def read(data: str, by_domain: bool = False) -> tuple[Classes, Classes | None]:
    """The training images, and the test images if the data set has its own."""
    if by_domain and data in SOURCES and not SOURCES[data].domains:
        named = ", ".join(name for name, source in SOURCES.items() if source.domains)
        raise HidekitError(
            f"{data} has no domains; choose from: {named}, or a folder of <domain>/<class>/."
        )
    if data in SOURCES:
        return SOURCES[data].read()
    if not Path(data).exists():
        raise Absent(
            f"Unknown data {data!r}; choose from: {', '.join(NAMES)}, "
            f"or an existing folder, zip or .npz. There is nothing at {Path(data).resolve()}."
        )
    return read_domains(Path(data)) if by_domain else _at(Path(data))


def _at(path: Path) -> tuple[Classes, Classes | None]:
    if path.suffix == ".npz":
        return arrays.read(path)
    if cifar.is_official(path):
        return cifar.read_official(path)
    cub = photographs.cub_folder(path)
    return photographs.read_cub(cub) if cub else read_folder(path)
