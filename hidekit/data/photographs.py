"""Data sets of photographs. Their images stay on disk until a batch needs them."""

from pathlib import Path

from hidekit.core.downloads import Published, fetch, unpacked
from hidekit.core.errors import Absent, HidekitError
from hidekit.core.files import downloads_folder
from hidekit.data.files import image_files
from hidekit.data.folders import Classes, read_domains, read_folder
from hidekit.data.images import Image

ARCHIVES = {
    "imagenet-r": Published(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "a61312130a589d0ca1a8fca1f2bd3337",
        megabytes=2200,
    ),
    "cub200": Published(
        "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz",
        "97eceeb196236b17998738112f37df78",
        megabytes=1150,
    ),
    "eurosat": Published(
        "https://zenodo.org/records/7711810/files/EuroSAT_RGB.zip",
        "f46e308c4d50d4bf32fedad2d3d62f3b",
    ),
    "resisc45": Published(  # TorchGeo's copy; the original is a RAR file behind a web page.
        "https://hf.co/datasets/torchgeo/resisc45/resolve/"
        "a826b44d938a883185f11ebe3d512d38b464312f/NWPU-RESISC45.zip",
        "75206b2e16446591afa88e2628744886",
    ),
}
_IMAGENET_100 = "n01440764", "n01855672"  # The first and the hundredth class by name.
_CUB, _CUB_TABLES = "CUB_200_2011", ("images.txt", "train_test_split.txt")


def imagenet_r() -> tuple[Classes, Classes | None]:
    """It has no official split."""
    return read_folder(unpacked("ImageNet-R", ARCHIVES["imagenet-r"], "imagenet-r"))


def eurosat() -> tuple[Classes, Classes | None]:
    return _zipped("EuroSAT", ARCHIVES["eurosat"], "EuroSAT_RGB")


def resisc45() -> tuple[Classes, Classes | None]:
    return _zipped("RESISC45", ARCHIVES["resisc45"], "NWPU-RESISC45")


def _zipped(title: str, archive: Published, name: str) -> tuple[Classes, Classes | None]:
    """The user's unpacked folder, or the zip as it is. Neither set has an official split."""
    folder = downloads_folder() / name
    return read_folder(folder if folder.is_dir() else fetch(title, archive))


def imagenet100() -> tuple[Classes, Classes]:
    """APG's subset: ImageNet's first 100 classes by name, tested on their validation images."""
    folder = downloads_folder() / "imagenet"
    names = sorted(path.name for path in folder.glob("train/n*") if path.is_dir())[:100]
    if not names or not all((folder / "val" / name).is_dir() for name in names):
        raise Absent(
            "ImageNet needs registration: fetch ILSVRC-2012 from https://image-net.org "
            f"and unpack it into train/<wnid>/ and val/<wnid>/ in {folder}."
        )
    if len(names) < 100 or (names[0], names[-1]) != _IMAGENET_100:
        raise HidekitError(
            f"{folder} holds another subset: ImageNet-100 is the 100 classes from "
            f"{' to '.join(_IMAGENET_100)}, not {len(names)} from {names[0]} to {names[-1]}."
        )
    train, test = (
        {name: [*map(Image.from_file, image_files(folder / split / name))] for name in names}
        for split in ("train", "val")
    )
    return train, test


def pacs() -> tuple[Classes, Classes | None]:
    """PACS (Li, Yang, Song and Hospedales, 2017). Its authors offer no address to download from."""
    if not (folder := downloads_folder() / "PACS").is_dir():
        raise Absent(f"PACS cannot be downloaded; put your copy's <domain>/<class>/ in {folder}.")
    return read_domains(folder)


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
