"""Data sets of small images that fit in memory: the digits, and the parts of 5-Datasets."""

import gzip
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hidekit.core.downloads import Published, fetch, unpacked
from hidekit.core.errors import HidekitError
from hidekit.data.cifar import MIRROR
from hidekit.data.folders import Classes, read_folder
from hidekit.data.images import Image


def _files(base: str, names: Sequence[str], *sums: str, mirror: str = "") -> list[Published]:
    return [Published(base + name, md5, mirror) for name, md5 in zip(names, sums, strict=True)]


_IDX = [f"{a}-{b}-ubyte.gz" for a in ("train", "t10k") for b in ("images-idx3", "labels-idx1")]
FILES = {
    "mnist": _files(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        _IDX,
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
        mirror="http://yann.lecun.com/exdb/mnist/",
    ),
    "fashion-mnist": _files(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        _IDX,
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
        mirror="https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/",
    ),
    "svhn": _files(
        "http://ufldl.stanford.edu/housenumbers/",
        ["train_32x32.mat", "test_32x32.mat"],
        "e26dedcc434d2e4c54c9b2d4a06d8373",
        "eb5a983be6a315427106f1b164d9cef3",
    ),
    "cifar10": [
        Published(
            "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
            "c58f30108f718f92721af3b95e74349a",
            MIRROR,
            170,
        )
    ],
    "notmnist": [
        Published(
            "https://github.com/facebookresearch/Adversarial-Continual-Learning"
            "/raw/main/data/notMNIST.zip"
        )
    ],
}
_DIGITS = [str(digit) for digit in range(10)]


def digits() -> tuple[Classes, None]:
    from sklearn.datasets import load_digits

    loaded = load_digits()
    grey = np.round(loaded.images * (255 / 16)).astype(np.uint8)
    return _classes("digit", grey, loaded.target, _DIGITS), None


def mnist() -> tuple[Classes, Classes]:
    return _read_idx("MNIST", "mnist", _DIGITS)


def fashion_mnist() -> tuple[Classes, Classes]:
    from torchvision.datasets import FashionMNIST

    return _read_idx("Fashion-MNIST", "fashion-mnist", FashionMNIST.classes)


def svhn() -> tuple[Classes, Classes]:
    from torchvision.datasets import SVHN

    folder, _ = (fetch("SVHN", file, "svhn").parent for file in FILES["svhn"])
    train, test = (
        _classes(part.split, part.data.transpose(0, 2, 3, 1), part.labels, _DIGITS)
        for part in (SVHN(folder, "train"), SVHN(folder, "test"))
    )
    return train, test


def cifar10() -> tuple[Classes, Classes]:
    """torchvision checks each file's checksum before it unpickles it."""
    from torchvision.datasets import CIFAR10

    folder = unpacked("CIFAR-10", FILES["cifar10"][0], CIFAR10.base_folder)
    try:
        parts = {name: CIFAR10(folder.parent, name == "train") for name in ("train", "test")}
    except RuntimeError as error:
        raise HidekitError(f"{folder} is not an intact copy of CIFAR-10; remove it.") from error
    train, test = (_classes(name, p.data, p.targets, p.classes) for name, p in parts.items())
    return train, test


def notmnist() -> tuple[Classes, Classes | None]:
    """The published archive holds a few broken images. They are left out, as in published runs."""
    train, test = read_folder(fetch("notMNIST", FILES["notmnist"][0]))
    return _readable(train), test and _readable(test)


def _readable(classes: Classes) -> Classes:
    kept: Classes = {name: [] for name in classes}
    for name, images in classes.items():
        for image in images:
            with suppress(HidekitError):
                kept[name].append(Image(image.name, image.decode()))
    return kept


def _read_idx(title: str, key: str, names: Sequence[str]) -> tuple[Classes, Classes]:
    from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor

    arrays = []
    with tempfile.TemporaryDirectory() as folder:  # torchvision reads only unpacked files.
        for file in FILES[key]:
            # Debian's copies are compressed differently, and gzip has a checksum of its own.
            packed, plain = fetch(title, file, key, check_copy=False), Path(folder) / "plain"
            try:
                plain.write_bytes(gzip.decompress(packed.read_bytes()))
                arrays.append(read_sn3_pascalvincent_tensor(str(plain)).numpy())
            except (gzip.BadGzipFile, zlib.error, EOFError, AssertionError, ValueError) as error:
                raise HidekitError(f"{packed} is not an intact IDX file; remove it.") from error
    images, labels, test_images, test_labels = arrays
    train = _classes("train", images, labels, names)
    return train, _classes("test", test_images, test_labels, names)


def _classes(part: str, arrays: np.ndarray, labels: Iterable[Any], names: Sequence[str]) -> Classes:
    """Each class's images in the order of the file. Grey is copied to three channels."""
    rgb = arrays if arrays.ndim == 4 else np.stack([arrays] * 3, axis=3)
    classes: Classes = {name: [] for name in names}
    for row, label in enumerate(labels):
        classes[names[label]].append(Image(f"{part}-{row}", rgb[row]))
    return classes
