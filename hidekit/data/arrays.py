"""Images from Python: single pictures to label, and data sets as arrays or a torch `Dataset`.

A data set in memory is saved as an `.npz` file named by its content, which a run can find again.
"""

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image as Pillow

from hidekit.core.errors import HidekitError, listing
from hidekit.core.files import digest, downloads_folder, replacing
from hidekit.data import files
from hidekit.data.decoding import Ambiguous, decode_array, to_rgb
from hidekit.data.folders import TEST_WORDS, TRAIN_WORDS, Classes
from hidekit.data.images import Image
from hidekit.data.labels import named_items

_IMAGE_WORDS, _LABEL_WORDS = ("x", "images"), ("y", "labels")


def as_images(pictures: Any) -> list[Image]:
    """One or several files, folders, zips, Pillow images, arrays or tensors."""
    images: list[Image] = []
    for picture in [pictures] if _is_one(pictures) else pictures:
        if isinstance(picture, str | Path):
            images += _at_path(Path(picture).expanduser())
        else:
            images.append(_image(picture, f"image {len(images)}"))
    if not images:
        raise HidekitError("No images were given.")
    return images


def _is_one(pictures: Any) -> bool:
    """Whether this is one picture or path, and not several."""
    if isinstance(pictures, np.ndarray) and pictures.dtype.kind not in "biuf":
        return False  # Paths, or pictures of several sizes.
    if not isinstance(pictures, np.ndarray | torch.Tensor):
        return isinstance(pictures, str | Path | Pillow.Image) or not hasattr(pictures, "__iter__")
    if pictures.ndim != 3:
        return pictures.ndim < 3
    if pictures.shape[2] <= 4:  # Channels come last.
        return True
    if len(pictures) in (3, 4):
        raise HidekitError(
            f"An array of {list(pictures.shape)} may be one colour image or {len(pictures)} grey "
            "ones; give [x] for one image, or list(x) for several."
        )
    return False


def _at_path(path: Path) -> list[Image]:
    if not path.exists():
        raise HidekitError(f"{path} does not exist.")
    if not path.is_dir() and (files.is_image(path) or not zipfile.is_zipfile(path)):
        return [Image.from_file(path)]
    if not (found := files.image_files(files.opened(path))):
        raise HidekitError(f"{path} holds no images ({', '.join(files.SUFFIXES)}).")
    files.skipped(path, len(found))
    return [Image.from_file(file) for file in found]


def _image(picture: Any, name: str) -> Image:
    if isinstance(picture, torch.Tensor):
        picture = picture.detach().cpu()
        picture = (picture.float() if picture.is_floating_point() else picture).numpy()
    numbers = isinstance(picture, np.ndarray) and picture.dtype.kind in "biuf"
    try:
        if numbers and picture.ndim in (2, 3) and picture.size:
            return Image(name, decode_array(picture))
        if isinstance(picture, Pillow.Image):
            return Image(name, to_rgb(picture))
    except Ambiguous as error:
        raise Ambiguous(error.cause, name) from error
    kind = type(picture).__name__
    if hasattr(picture, "shape"):
        kind += f" {list(picture.shape)}"
    raise HidekitError(f"Expected a path, a Pillow image or an image's array, not {kind}.")


def is_in_memory(data: Any) -> bool:
    """A `Dataset`, a pair of images and labels, or a dict of either for `train` and `test`."""
    pair = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str | Path)
    return pair or isinstance(data, Mapping | torch.utils.data.Dataset)


def save(data: Any) -> Path:
    """The `.npz` file that holds `data`. It is written unless it exists."""
    splits = data if isinstance(data, Mapping) else {"train": data}
    known = set(splits) in ({"train"}, {"train", "test"})
    if not known or not all(map(is_in_memory, splits.values())):
        raise HidekitError("A dict of data needs train, and maybe test: Datasets or (x, y) pairs.")
    arrays, content = {}, []
    for split, part in splits.items():
        classes = _classes(part, split)
        images = [image for each in classes.values() for image in each]
        labels = [name for name, each in classes.items() for _ in each]
        arrays[f"y_{split}"] = np.array(labels)
        if len({image.decode().shape for image in images}) == 1:
            arrays[f"x_{split}"] = np.stack([image.decode() for image in images])
        else:
            arrays |= {f"x_{split}.{row}": image.decode() for row, image in enumerate(images)}
        content += [split, labels, [image.key.hex() for image in images]]
    file = downloads_folder() / "arrays" / f"arrays-{digest(content)[:12]}.npz"
    if not file.is_file():
        with replacing(file) as partial, partial.open("wb") as opened:
            np.savez(opened, allow_pickle=False, **arrays)
    return file


def read(path: Path) -> tuple[Classes, Classes | None]:
    """The training images of an `.npz` file, and its test images if it sets any apart."""
    arrays = _load(path)
    train = _take_split(path, arrays, "train", (*TRAIN_WORDS, ""))
    if train is None:
        raise HidekitError(
            f"{path} has {listing(arrays)}; it needs x and y, or x_train, y_train, x_test, y_test."
        )
    test = _take_split(path, arrays, "test", TEST_WORDS)
    if unused := [key for key, array in arrays.items() if _may_set_a_split(key, array)]:
        if test is None:
            raise HidekitError(
                f"{path} also has {listing(unused)}, which may set test images apart; "
                "save those as x_test and y_test, or leave these arrays out."
            )
        warnings.warn(f"Skipped in {path}: {listing(unused)}.", stacklevel=2)
    return train, test


def _load(path: Path) -> dict[str, Any]:
    """Images of several sizes are saved one by one, as `<key>.<row>`. They come back as a list."""
    try:
        with np.load(path) as saved:
            arrays: dict[str, Any] = dict(saved)
    except (ValueError, OSError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise HidekitError(f"{path} is not an intact .npz file of plain arrays.") from error
    for key in [key.removesuffix(".0") for key in arrays if key.endswith(".0")]:
        images = arrays[key] = []
        while f"{key}.{len(images)}" in arrays:
            images.append(arrays.pop(f"{key}.{len(images)}"))
    return arrays


def _take_split(
    path: Path, arrays: dict[str, Any], split: str, words: tuple[str, ...]
) -> Classes | None:
    """Remove from `arrays` the images and labels that are named by the first of `words` in use."""
    for word in words:
        images, labels = _keys(arrays, word, _IMAGE_WORDS), _keys(arrays, word, _LABEL_WORDS)
        if not images and not labels:
            continue
        if len(images) != 1 or len(labels) != 1:
            raise HidekitError(
                f"For its {split} split, {path} has {listing(images + labels)}; it needs one "
                f"array of images and one of labels, such as x_{split} and y_{split}."
            )
        pair = arrays.pop(images[0]), arrays.pop(labels[0])
        return _classes(pair, word or split)
    return None


def _keys(arrays: dict[str, Any], word: str, roles: tuple[str, ...]) -> list[str]:
    """The keys that join `word` and one of `roles`, in either order and any case."""
    spellings = {role + word for role in roles} | {word + role for role in roles}
    return [key for key in arrays if key.lower().replace("_", "") in spellings]


def _may_set_a_split(key: str, array: Any) -> bool:
    holds_images = isinstance(array, list) or array.ndim >= 3
    return holds_images or re.search("train|test|val|split", key, re.IGNORECASE) is not None


def _classes(part: Any, split: str) -> Classes:
    classes: Classes = {}
    for row, (picture, name) in enumerate(named_items(part, split)):
        classes.setdefault(name, []).append(_image(picture, f"{split}-{row}"))
    if not classes:
        raise HidekitError(f"The {split} data has no images.")
    return classes
