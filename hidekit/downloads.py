"""Published files: the user's copy in the downloads folder, or a download."""

import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from hidekit.errors import HidekitError
from hidekit.files import downloads_folder


class Published(NamedTuple):
    url: str
    md5: str | None = None  # None where its publisher gives none.


def fetch(title: str, file: Published, subfolder: str = "", check_copy: bool = True) -> Path:
    """`file` under its published name. A download that is cut off or wrong leaves nothing."""
    import pooch

    path = downloads_folder() / subfolder / file.url.rpartition("/")[2]
    advice = f"Fetch {file.url} and put it in {path.parent}."
    if path.is_file():  # pooch would replace a file that differs, and it may be the user's own.
        if check_copy and file.md5 and pooch.file_hash(str(path), "md5") != file.md5:
            raise HidekitError(f"Could not use {path} for {title}: its checksum is wrong. {advice}")
        return path
    try:
        checksum = file.md5 and f"md5:{file.md5}"
        return Path(pooch.retrieve(file.url, checksum, path.name, path.parent, progressbar=True))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "MD5" in str(error) else "the download failed"
        raise HidekitError(f"Could not get {title}: {cause}. {advice}") from error


def unpacked(title: str, archive: Published, name: str) -> Path:
    """The folder `name` of a tar archive. It appears in the downloads folder only once whole."""
    folder = downloads_folder() / name
    if folder.is_dir():
        return folder
    file = fetch(title, archive)
    with FileLock(file.with_name(f".{name}.lock")):
        if not folder.is_dir():  # Another process may have unpacked it meanwhile.
            with tarfile.open(file) as tar, tempfile.TemporaryDirectory(dir=file.parent) as partial:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Since 3.11.4.
                tar.extractall(partial)
                (Path(partial) / name).rename(folder)
    return folder
