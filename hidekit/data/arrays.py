"""Images from Python: single pictures to label, and data sets as arrays or a torch `Dataset`.

A data set in memory is saved as an `.npz` file named by its content, which a run can find again.
"""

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
from hidekit.data.folders import Classes
from hidekit.data.images import Image, as_uint8, to_rgb

_KEYS = (("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}_x", "{}_y"))
_UNSPLIT = (("x", "y"), ("images", "labels"))


def as_images(pictures: Any) -> list[Image]:
    """One or several files, folders, zips, Pillow images, arrays or tensors."""
    single = isinstance(pictures, str | Path | Pillow.Image) or not hasattr(pictures, "__iter__")
    if isinstance(pictures, np.ndarray):  # [H, W] or [H, W, channels]
        single = pictures.dtype.kind in "biuf" and pictures.shape[2:] in ((), (1,), (3,), (4,))
    elif isinstance(pictures, torch.Tensor):
        single = pictures.ndim == 2 or (pictures.ndim == 3 and len(pictures) in (1, 3))
    images: list[Image] = []
    for picture in [pictures] if single else pictures:
        if isinstance(picture, str | Path):
            images += _at_path(Path(picture).expanduser())
        else:
            images.append(_image(picture, f"image {len(images)}"))
    if not images:
        raise HidekitError("No images were given.")
    return images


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
    try:
        if isinstance(picture, np.ndarray) and picture.ndim in (2, 3) and picture.size:
            if picture.ndim == 3 and picture.shape[2] > 4:  # Channels come first.
                picture = picture.transpose(1, 2, 0)
            picture = as_uint8(picture[..., 0] if picture.shape[2:] == (1,) else picture)
            picture = Pillow.fromarray(picture) if picture.shape[2:] < (5,) else picture
        if isinstance(picture, Pillow.Image):
            return Image(name, to_rgb(picture))
    except HidekitError as error:
        raise HidekitError(f"{name} cannot be read. {error}.") from error
    kind = f"{type(picture).__name__} {list(getattr(picture, 'shape', ())) or ''}".strip()
    raise HidekitError(f"Expected a path, a Pillow image or an image's array, not {kind}.")


def is_in_memory(data: Any) -> bool:
    """A `Dataset`, a pair of images and labels, or a dict of either for `train` and `test`."""
    pair = isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], str | Path)
    return pair or isinstance(data, Mapping | torch.utils.data.Dataset)


def save(data: Any) -> Path:
    splits = data if isinstance(data, Mapping) else {"train": data}
    if set(splits) not in ({"train"}, {"train", "test"}) or not all(
        map(is_in_memory, splits.values())
    ):
        raise HidekitError("A dict of data needs train, and maybe test: Datasets or (x, y) pairs.")
    arrays, keys = {}, []
    for split, part in splits.items():
        classes = _classes(part, split)
        images = [image for own in classes.values() for image in own]
        arrays[f"y_{split}"] = np.repeat(list(classes), list(map(len, classes.values())))
        if len({image.decode().shape for image in images}) == 1:
            arrays[f"x_{split}"] = np.stack([image.decode() for image in images])
        else:
            arrays |= {f"x_{split}.{row}": image.decode() for row, image in enumerate(images)}
        keys += [split, arrays[f"y_{split}"].tolist(), [image.key.hex() for image in images]]
    if not (file := downloads_folder() / "arrays" / f"arrays-{digest(keys)[:12]}.npz").is_file():
        with replacing(file) as partial, partial.open("wb") as content:
            np.savez(content, allow_pickle=False, **arrays)
    return file


def read(path: Path) -> tuple[Classes, Classes | None]:
    try:
        with np.load(path) as saved:
            arrays = {key.lower(): saved[key] for key in saved}
    except (ValueError, OSError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise HidekitError(f"{path} is not an intact .npz file of plain arrays.") from error

    def split(name: str, *others: tuple[str, str]) -> Classes | None:
        for x, y in (*((x.format(name), y.format(name)) for x, y in _KEYS), *others):
            if y in arrays and (x in arrays or f"{x}.0" in arrays):
                rows = range(len(arrays[y]))
                images = arrays[x] if x in arrays else [arrays[f"{x}.{row}"] for row in rows]
                return _classes((images, arrays[y]), name)
        return None

    if (train := split("train", *_UNSPLIT)) is None:
        raise HidekitError(
            f"{path} has {listing(arrays)}; it needs x and y, or x_train, y_train, x_test, y_test."
        )
    return train, split("test") or split("val")


def _classes(part: Any, split: str) -> Classes:
    """A `Dataset`'s `classes`, if it has any, name its labels."""
    if isinstance(part, tuple):
        if len(part[0]) != len(part[1]):
            raise HidekitError(f"There are {len(part[0])} images but {len(part[1])} labels.")
        pairs: Any = zip(*part, strict=True)
    else:
        pairs = map(part.__getitem__, range(len(part))) if hasattr(part, "__len__") else part
    names = getattr(getattr(part, "dataset", part), "classes", None)
    classes: Classes = {}
    for row, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2 or np.asarray(pair[1]).size != 1:
            raise HidekitError(f"Item {row} of {split} is not a pair of an image and one label.")
        label = np.asarray(pair[1]).item()
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        name = str(names[label] if names and isinstance(label, int) else label)
        classes.setdefault(name, []).append(_image(pair[0], f"{split}-{row}"))
    if not classes:
        raise HidekitError(f"The {split} data has no images.")
    return classes
