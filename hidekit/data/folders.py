"""What the folders of a data set mean: splits, domains and classes."""

import re
from pathlib import Path

from hidekit.core.errors import HidekitError, listing
from hidekit.data.files import entries, folders, image_files, is_image, opened
from hidekit.data.images import File, Image

Classes = dict[str, list[Image]]
"""Each class's images, in the order of their file names."""

Splits = tuple[File, File | None]
TRAIN_WORDS = ("train", "training")
# The first of these that a data set has is its test split.
TEST_WORDS = ("test", "testing", "val", "valid", "validation", "eval", "evaluation")


def read_folder(path: Path) -> tuple[Classes, Classes | None]:
    """The training images, and the test images if the folder sets any apart."""
    root = _unwrap(opened(path))
    if splits := _splits(root):
        return _classes(splits[0]), _classes(splits[1]) if splits[1] else None
    inside = {name: _named(child) for name, child in folders(root).items()}
    if inside and all(train and test for train, test in inside.values()):  # <class>/train/
        return (
            {name: _images(train) for name, (train, _) in inside.items()},
            {name: _images(test) for name, (_, test) in inside.items()},
        )
    return _classes(root), None


def domain_folders(path: Path) -> dict[str, Splits]:
    """Each domain's training and test folders. The split may lie above the domains or in each."""
    root = _inner(opened(path))
    train, test = _splits(root) or (root, None)
    tests = folders(test) if test else {}
    return {name: _splits(d) or (d, tests.get(name)) for name, d in folders(train).items()}


def read_domains(path: Path) -> tuple[Classes, Classes | None]:
    """As `read_folder`, with each class named `<domain>/<class>`."""
    domains = domain_folders(path)
    if len(domains) < 2 or not all(folders(train) for train, _ in domains.values()):
        raise HidekitError(f"{path} needs <domain>/<class>/ folders, for at least two domains.")
    splits: tuple[Classes, Classes] = {}, {}
    for domain, sides in domains.items():
        for split, folder in zip(splits, sides, strict=True):
            classes = _classes(folder) if folder else {}
            split.update({f"{domain}/{name}": images for name, images in classes.items()})
    return splits[0], splits[1] or None


def _named(folder: File, pattern: str = "{}") -> tuple[File | None, File | None]:
    """The children that are named as a training split and as a test split."""
    children = folders(folder)

    def first(words: tuple[str, ...]) -> File | None:
        for word in words:
            for name, child in children.items():
                if re.fullmatch(pattern.format(word), name, re.IGNORECASE):
                    return child
        return None

    return first(TRAIN_WORDS), first(TEST_WORDS)


def _splits(folder: File) -> Splits | None:
    """The training and test folders. A lone class called "train", as in CIFAR-100, is no split."""
    train, test = _named(folder)
    if train and folders(train) and (test or len(folders(folder)) == 1):
        return train, test
    # Such as seg_train or "Test set". These could be classes, unless they hold the same ones.
    train, test = _named(folder, r"(.*[\W_])?{}([\W_].*|set|data)?")
    if train and test and folders(_inner(train)).keys() & folders(_inner(test)).keys():
        return _inner(train), _inner(test)
    return None


def _inner(folder: File) -> File:
    """Step into wrapping folders."""
    children = list(folders(folder).values())
    wraps = len(children) == 1 and folders(children[0]) and not _splits(folder)
    return _inner(children[0]) if wraps else folder


def _unwrap(folder: File) -> File:
    """The one data set in `folder`."""
    if _splits(folder := _inner(folder)):
        return folder
    inner = [c for c in folders(folder).values() if (splits := _splits(c)) and splits[1]]
    if len(inner) > 1:
        raise HidekitError(
            f"{folder} holds several data sets ({listing(child.name for child in inner)}); "
            "choose one, or set scenario=domain if they are domains."
        )
    return inner[0] if inner else folder


def _classes(folder: File) -> Classes:
    if not (children := folders(folder)):
        raise HidekitError(
            f"{folder} has no class folders; expected <class>/ or train/<class>/ and test/<class>/."
        )
    if len(children) > 1 and not any(is_image(e) for c in children.values() for e in entries(c)):
        shared = set.intersection(*(set(folders(child)) for child in children.values()))
        if len(shared) > 1:
            raise HidekitError(
                f"In {folder}, {listing(children, 4)} all hold {listing(sorted(shared), 4)}, so "
                "the classes are ambiguous. If the former are splits, name them train and test; "
                "if domains, set scenario=domain; if classes, move an image up into one of them."
            )
    return {name: _images(child) for name, child in children.items()}


def _images(folder: File | None) -> list[Image]:
    return [Image.from_file(file) for file in image_files(folder)] if folder else []
