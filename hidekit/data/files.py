"""Walking folders and zip files as their owners see them."""

import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePath

from hidekit.core.errors import HidekitError, listing
from hidekit.data.images import File

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif"),
    *(".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
)
_SYSTEM = (  # How the names of hidden files, thumbnails and bins begin.
    *(".", "__MACOSX", "__pycache__", "@eaDir", "@__thumb", "@Recycle", "@Recently-Snapshot"),
    *("#recycle", "#snapshot", "$RECYCLE.BIN", "System Volume Information", "lost+found"),
    *("Thumbs.db", "desktop.ini"),
)
_MOST_FILE_GB, _MOST_ARCHIVE_GB = 2, 500


def is_image(file: File) -> bool:
    return file.name.lower().endswith(SUFFIXES)


def name_of(entry: File) -> str:
    return unicodedata.normalize("NFC", entry.name)  # macOS stores accents decomposed.


def entries(folder: File) -> list[File]:
    """By name, without system files and links that lead back to a folder above."""
    try:
        visible = [entry for entry in folder.iterdir() if not entry.name.startswith(_SYSTEM)]
    except OSError as error:
        raise HidekitError(f"Could not read {folder} ({error.strerror}).") from error
    for link in [entry for entry in visible if isinstance(entry, Path) and entry.is_symlink()]:
        if not link.exists() and (is_image(link) or not link.suffix):
            raise HidekitError(f"{link} is a broken link to {link.readlink()}; mend or remove it.")
        if link.is_dir() and any(p.resolve().is_relative_to(link.resolve()) for p in link.parents):
            visible.remove(link)
    return sorted(visible, key=name_of)


def folders(folder: File) -> dict[str, File]:
    found: dict[str, File] = {}
    for child in (entry for entry in entries(folder) if entry.is_dir()):
        if found.setdefault(name_of(child), child) is not child:
            raise HidekitError(
                f"{folder} has two folders named {name_of(child)}, whose accents are encoded "
                "differently; merge them."
            )
    return found


def walk(folder: File) -> Iterator[File]:
    for entry in entries(folder):
        yield from walk(entry) if entry.is_dir() else [entry]


def image_files(folder: File) -> list[File]:
    return list(filter(is_image, walk(folder)))


def skipped(path: Path, used: int) -> dict[str, int]:
    """Warn of the files under `path` that are not among the `used` images, and count them."""
    files = list(walk(opened(path)))
    kinds = Counter(
        PurePath(f.name).suffix.lower() or "no suffix" for f in files if not is_image(f)
    )
    if (outside := len(files) - kinds.total() - used) > 0:
        kinds["images outside the classes"] = outside
    if kinds:
        warnings.warn(f"Skipped in {path}: {counted(kinds)}.", stacklevel=2)
    return dict(kinds)


def counted(kinds: dict[str, int]) -> str:
    return listing(f"{count} {kind}" for kind, count in kinds.items())


def opened(path: Path) -> File:
    """A zip is read in place and never unpacked, so no name in it can reach another folder."""
    if path.is_dir():
        return path
    try:
        try:  # macOS writes UTF-8 without saying so.
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
        except UnicodeDecodeError:
            archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise HidekitError(f"{path} is not a folder or an intact zip file ({error}).") from error
    for member in archive.filelist:
        member.filename = member.filename.replace("\\", "/")
    archive.NameToInfo = {member.filename: member for member in archive.filelist}
    images = [member for member in archive.filelist if member.filename.lower().endswith(SUFFIXES)]
    check_unpacked_size(path, {member.filename: member.file_size for member in images})
    if locked := [member.filename for member in images if member.flag_bits & 1]:
        raise HidekitError(f"{path} needs a password for {listing(locked, 1)}; unpack it first.")
    return zipfile.Path(archive)


def check_unpacked_size(archive: Path, sizes: dict[str, int]) -> None:
    """From the sizes that an archive states for the files to be read, before any is."""
    if large := [name for name, size in sizes.items() if size > _MOST_FILE_GB * 1e9]:
        raise HidekitError(f"In {archive}, {listing(large, 3)} would exceed {_MOST_FILE_GB} GB.")
    if (total := sum(sizes.values()) / 1e9) > _MOST_ARCHIVE_GB:
        raise HidekitError(
            f"{archive} would unpack to {total:.0f} GB, and the limit is {_MOST_ARCHIVE_GB}; "
            "if that is right, unpack it yourself."
        )
