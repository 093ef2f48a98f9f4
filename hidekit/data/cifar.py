"""CIFAR-100 in its official Python format: downloaded, or the user's archive or folder."""

import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from hidekit.core.downloads import Published, fetch
from hidekit.core.errors import HidekitError, listing
from hidekit.core.files import downloads_folder
from hidekit.data.files import check_unpacked_size
from hidekit.data.folders import Classes
from hidekit.data.images import Image

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
MIRROR = "https://cave.cs.toronto.edu/kriz/"
_FOLDER, _PARTS = "cifar-100-python", ("train", "test", "meta")


class _ArraysOnly(pickle.Unpickler):
    """The format is a pickle. This reader builds arrays and refuses to run anything else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if (module, name) == ("_codecs", "encode"):  # How protocol 2 spells bytes.
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def is_official(path: Path) -> bool:
    """Whether `path` is the official archive, its unpacked folder, or the folder above that."""
    return path.name.endswith((".tar.gz", ".tgz", ".tar")) or _unpacked(path) is not None


def locate() -> Path:
    """The user's copy in the downloads folder, else a download whose checksum has been checked."""
    folder = downloads_folder()
    for copy in (folder / _FOLDER, folder / "cifar100"):
        if copy.is_dir():
            return copy
    return fetch("CIFAR-100", Published(URL, MD5, MIRROR, 169))


def read_official(path: Path) -> tuple[Classes, Classes]:
    """The training and test images of each class, in the order of their file names."""
    try:
        parts = _read_parts(path)
        if missing := [name for name in _PARTS if name not in parts]:
            raise HidekitError(
                f"{path} is not the CIFAR-100 archive: it lacks {listing(missing)}. "
                "Unpack any other archive, and give its folder."
            )
        names = [_text(name) for name in parts["meta"]["fine_label_names"]]
        return _classes(parts["train"], names), _classes(parts["test"], names)
    except (tarfile.TarError, pickle.UnpicklingError, zlib.error, EOFError, KeyError) as error:
        raise HidekitError(f"{path} is not an intact copy of CIFAR-100 ({error}).") from error


def _unpacked(path: Path) -> Path | None:
    return next((p for p in (path, path / _FOLDER) if (p / "meta").is_file()), None)


def _read_parts(path: Path) -> dict[str, dict[str, Any]]:
    parts = {}
    if folder := _unpacked(path):
        for name in _PARTS:
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    parts[name] = _unpickle(file)
        return parts
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            check_unpacked_size(path, {member.name: member.size})
            if name in _PARTS and (content := archive.extractfile(member)):
                parts[name] = _unpickle(content)
    return parts


def _unpickle(file: IO[bytes]) -> dict[str, Any]:
    return {_text(key): value for key, value in _ArraysOnly(file, encoding="latin1").load().items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _classes(part: dict[str, Any], names: list[str]) -> Classes:
    arrays = part["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    files = [_text(name) for name in part["filenames"]]
    classes: Classes = {name: [] for name in names}
    for row in sorted(range(len(files)), key=files.__getitem__):
        classes[names[part["fine_labels"][row]]].append(Image(files[row], arrays[row]))
    return classes
