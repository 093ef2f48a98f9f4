"""Folders and zip files of `<class>/` or `train/<class>/` and `test/<class>/` images."""

import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image as Pillow

from hidekit.data.images import File, Image, to_rgb
from hidekit.errors import HidekitError, listing

Classes = dict[str, list[Image]]
"""Each class's images, in the order of their file names."""

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_MOST_FILE_GB, _MOST_ARCHIVE_GB = 2, 500
_TEST_NAMES = ("test", "val", "valid", "validation")


def image_files(folder: File) -> Iterator[File]:
    """Every image file under `folder`, by name, without hidden and system files."""
    for entry in _entries(folder):
        if entry.is_dir():
            yield from image_files(entry)
        elif entry.name.lower().endswith(SUFFIXES):
            yield entry


def as_images(pictures: Any) -> list[Image]:
    """One or several files, folders, Pillow images or uint8 arrays of [H, W] or [H, W, 3]."""
    grey_or_rgb = isinstance(pictures, np.ndarray) and pictures.shape[2:] in ((), (3,), (4,))
    single = grey_or_rgb or isinstance(pictures, str | Path | Pillow.Image)
    images: list[Image] = []
    for picture in [pictures] if single else pictures:
        if isinstance(picture, str | Path):
            images += _at_path(Path(picture).expanduser())
            continue
        if isinstance(picture, np.ndarray) and picture.dtype == np.uint8:
            picture = Pillow.fromarray(picture)
        if not isinstance(picture, Pillow.Image):
            kind = f"{type(picture).__name__} {getattr(picture, 'dtype', '')}".strip()
            raise HidekitError(f"Expected a path, a Pillow image or a uint8 array, not {kind}.")
        images.append(Image.from_array(to_rgb(picture), f"image {len(images)}"))
    if not images:
        raise HidekitError("No images were given.")
    return images


def _at_path(path: Path) -> list[Image]:
    if not path.exists():
        raise HidekitError(f"{path} does not exist.")
    files = list(image_files(path)) if path.is_dir() else [path]
    if not files:
        raise HidekitError(f"{path} holds no images ({', '.join(SUFFIXES)}).")
    return [Image.from_file(file) for file in files]


def read_folder(path: Path) -> tuple[Classes, Classes | None]:
    """The training images, and the test images if the folder sets any apart."""
    with _opened(path) as top:
        root = _unwrap(top)
        train, test = _splits(root) or (root, None)
        return _classes(train), _classes(test) if test else None


def domain_folders(path: Path) -> dict[str, tuple[File, File | None]]:
    """Each domain's training and test folders. The split may lie above the domains or in each."""
    with _opened(path) as root:
        while not _splits(root) and len(children := _folders(root)) == 1 and _folders(children[0]):
            root = children[0]
        train, test = _splits(root) or (root, None)
        tests = {_name(folder): folder for folder in _folders(test)} if test else {}
        return {_name(d): _splits(d) or (d, tests.get(_name(d))) for d in _folders(train)}


def read_domains(path: Path) -> tuple[Classes, Classes | None]:
    """As `read_folder`, with each class named `<domain>/<class>`."""
    domains = domain_folders(path)
    if len(domains) < 2 or not all(_folders(train) for train, _ in domains.values()):
        raise HidekitError(f"{path} needs <domain>/<class>/ folders, for at least two domains.")
    splits: tuple[Classes, Classes] = {}, {}
    with _opened(path):
        for domain, folders in domains.items():
            for split, folder in zip(splits, folders, strict=True):
                classes = _classes(folder) if folder else {}
                split.update({f"{domain}/{name}": images for name, images in classes.items()})
    return splits[0], splits[1] or None


@contextmanager
def _opened(path: Path) -> Iterator[File]:
    try:
        yield path if path.is_dir() else _zip(path)
    except zipfile.BadZipFile as error:
        raise HidekitError(f"{path} is not a folder or an intact zip file ({error}).") from error


def _zip(path: Path) -> zipfile.Path:
    """It is read in place and never unpacked, so no name in it can reach another folder."""
    root = zipfile.Path(path)
    members = root.root.infolist()
    images = [member for member in members if member.filename.lower().endswith(SUFFIXES)]
    check_unpacked_size(path, {member.filename: member.file_size for member in images})
    if locked := [member.filename for member in images if member.flag_bits & 1]:
        raise HidekitError(f"{path} needs a password for {listing(locked, 1)}; unpack it first.")
    return root


def check_unpacked_size(archive: Path, sizes: dict[str, int]) -> None:
    """From the sizes that an archive states for the files to be read, before any is."""
    if large := [name for name, size in sizes.items() if size > _MOST_FILE_GB * 1e9]:
        raise HidekitError(f"In {archive}, {listing(large, 3)} would exceed {_MOST_FILE_GB} GB.")
    if (total := sum(sizes.values()) / 1e9) > _MOST_ARCHIVE_GB:
        raise HidekitError(
            f"{archive} would unpack to {total:.0f} GB, and the limit is {_MOST_ARCHIVE_GB}; "
            "if that is right, unpack it yourself."
        )


def _name(entry: File) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents decomposed.


def _entries(folder: File) -> list[File]:
    visible = (e for e in folder.iterdir() if not e.name.startswith((".", "__MACOSX")))
    return sorted(visible, key=_name)


def _folders(folder: File) -> list[File]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _splits(folder: File) -> tuple[File, File | None] | None:
    """The training and test folders. A lone class called "train", as in CIFAR-100, is no split."""
    named = {child.name.lower(): child for child in _folders(folder)}
    if "train" not in named or not _folders(named["train"]):
        return None
    test = next((named[name] for name in _TEST_NAMES if name in named), None)
    return (named["train"], test) if test or len(named) == 1 else None


def _unwrap(folder: File) -> File:
    """Step into a wrapping folder."""
    if _splits(folder):
        return folder
    children = _folders(folder)
    if len(children) == 1 and _folders(children[0]):
        return _unwrap(children[0])
    if inner := [child for child in children if (splits := _splits(child)) and splits[1]]:
        if len(inner) > 1:
            names = listing(child.name for child in inner)
            raise HidekitError(f"{folder} holds several data sets ({names}); choose one.")
        return inner[0]
    return folder


def _classes(folder: File) -> Classes:
    children = _folders(folder)
    if not children:
        raise HidekitError(
            f"{folder} has no class folders; expected <class>/ or train/<class>/ and test/<class>/."
        )
    return {_name(child): [Image.from_file(f) for f in image_files(child)] for child in children}
