"""ImageNet-R and CUB-200. Their photographs stay on disk until a batch needs them."""

from pathlib import Path

from hidekit.data.folders import Classes, read_folder
from hidekit.data.images import Image
from hidekit.downloads import Published, unpacked
from hidekit.errors import HidekitError

ARCHIVES = {
    "imagenet-r": Published(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "a61312130a589d0ca1a8fca1f2bd3337",
    ),
    "cub200": Published(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
    ),
}
_CUB, _CUB_TABLES = "CUB_200_2011", ("images.txt", "train_test_split.txt")


def imagenet_r() -> tuple[Classes, Classes | None]:
    """It has no official split."""
    return read_folder(unpacked("ImageNet-R", ARCHIVES["imagenet-r"], "imagenet-r"))


def cub200() -> tuple[Classes, Classes]:
    return read_cub(unpacked("CUB-200", ARCHIVES["cub200"], _CUB))


def cub_folder(path: Path) -> Path | None:
    """`path` or the folder in it, if that is an unpacked CUB-200."""
    folders = path, path / _CUB
    return next((f for f in folders if all((f / name).is_file() for name in _CUB_TABLES)), None)


def read_cub(folder: Path) -> tuple[Classes, Classes]:
    """The official split, with the images uncropped."""
    splits: dict[str, Classes] = {"1": {}, "0": {}}
    try:
        files, sides = (_table(folder / name) for name in _CUB_TABLES)
        for number, file in sorted(files.items(), key=lambda item: item[1]):
            images = splits[sides[number]].setdefault(file.partition("/")[0], [])
            images.append(Image.from_file(folder / "images" / file))
    except (OSError, KeyError, ValueError) as error:
        raise HidekitError(f"{folder} is not an intact copy of CUB-200 ({error}).") from error
    return splits["1"], splits["0"]


def _table(file: Path) -> dict[str, str]:
    lines = filter(None, map(str.strip, file.read_text("utf-8-sig").splitlines()))
    return dict(line.split(maxsplit=1) for line in lines)
