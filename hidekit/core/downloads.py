"""Published files: the user's copy in the downloads folder or the hub's cache, or a download."""

import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from hidekit.core import progress
from hidekit.core.errors import Absent, HidekitError
from hidekit.core.files import downloads_folder, locked

RETRIES = 2
_allowed = ContextVar("downloads", default=True)


class Published(NamedTuple):
    url: str
    md5: str | None = None  # None where its publisher gives none.
    mirror: str = ""  # The publisher's other folder with the same file.
    megabytes: int | None = None


class Needed(Absent):
    """A download would bring it."""


def forbidden() -> Any:
    """Within this, what is not on the machine is `Absent`."""
    return progress.setting(_allowed, False)


def fetch(title: str, file: Published, subfolder: str = "", check_copy: bool = True) -> Path:
    """`file` under its published name. A download that is cut off or wrong leaves nothing."""
    import pooch

    path = downloads_folder() / subfolder / file.url.rpartition("/")[2]
    advice = f"Fetch {file.url} and put it in {path.parent}."
    if path.is_file():  # pooch would replace a file that differs, and it may be the user's own.
        if check_copy and file.md5 and pooch.file_hash(str(path), "md5") != file.md5:
            raise HidekitError(f"Could not use {path} for {title}: its checksum is wrong. {advice}")
        return path
    _announce(f"{path.name} of {title}", file.megabytes)
    causes = []
    for url in [file.url, *([file.mirror + path.name] if file.mirror else [])]:
        try:
            with _locked(path), progress.job(1) as meter:
                source = pooch.Pooch(
                    path.parent,
                    url.removesuffix(path.name),
                    {path.name: file.md5 and f"md5:{file.md5}"},
                    retry_if_failed=RETRIES,
                )
                headers = {"User-Agent": f"hidekit/{version('hidekit')}"}
                get = pooch.HTTPDownloader(_Bytes(meter), 2**18, headers=headers, timeout=30)
                pooch.get_logger().setLevel("WARNING")
                return Path(source.fetch(path.name, downloader=get))
        except (OSError, ValueError) as error:
            causes.append(f"{url.split('/')[2]}: {_cause(error)}")
    raise Absent(f"Could not get {title} ({'; '.join(causes)}). {advice}")


def unpacked(title: str, archive: Published, name: str) -> Path:
    """The folder `name` of a tar archive. It appears in the downloads folder only once whole."""
    folder = downloads_folder() / name
    if folder.is_dir():
        return folder
    file = fetch(title, archive)
    with _locked(folder):
        if not folder.is_dir():  # Another process may have unpacked it meanwhile.
            with tarfile.open(file) as tar, tempfile.TemporaryDirectory(dir=file.parent) as partial:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Since 3.11.4.
                tar.extractall(partial)
                (Path(partial) / name).rename(folder)
    return folder


def from_hub(repo: str, name: str, megabytes: int | None = None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import errors

    if isinstance(cached := hub.try_to_load_from_cache(repo, name), str):
        return Path(cached)
    _announce(f"{name} of {repo}", megabytes)
    if tell := progress.listener.get():  # It may cancel, and only a process can be stopped.
        script = f"import huggingface_hub as hub; hub.hf_hub_download({repo!r}, {name!r})"
        child = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
        try:
            while child.poll() is None:
                tell(f"downloading {repo}", 0)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(0.2)
        finally:
            child.kill()
    try:
        return Path(hub.hf_hub_download(repo, name, library_name="hidekit", tqdm_class=_TextBar))
    except errors.GatedRepoError as error:
        raise HidekitError(f"{repo} is gated: accept its terms, then `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise HidekitError(f"The hub has no model {repo}, or it is private.") from error
    except errors.RemoteEntryNotFoundError as error:
        raise HidekitError(f"The hub's model {repo} has no {name}.") from error
    except Exception as error:  # The hub's errors have no common base.
        raise Absent(f"Could not get {name} of {repo} from the hub ({_cause(error)}).") from error


def _announce(title: str, megabytes: int | None) -> None:
    if not _allowed.get():
        raise Needed(f"{title} has not been downloaded.")
    minutes = max(1, round((megabytes or 0) * 8 / 50 / 60))
    size = f": {megabytes} MB, about {minutes} min at 50 Mbit/s" if megabytes else ""
    progress.say(f"Downloading {title}{size}.")


def _locked(path: Path) -> Any:
    """A second process waits, and then finds the first one's file."""
    return locked(path.with_name(f".{path.name}.lock"), path.name)


def _cause(error: BaseException) -> str:
    """The HTTP status, or else the innermost reason."""
    while (response := getattr(error, "response", None)) is None:
        if not (inner := error.__cause__ or error.__context__):
            reason = getattr(error, "strerror", None) or str(error).splitlines()[0]
            return "its checksum is wrong" if "MD5" in reason else reason
        error = inner
    return f"HTTP {response.status_code}"


class _TextBar(tqdm):
    """The hub's own bar would be a widget in a notebook. Up to 1.9, it gives any bar a `name`."""

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)


class _Bytes:
    """What pooch takes for a progress bar."""

    total = 0

    def __init__(self, meter: progress.Meter) -> None:
        self._meter, self._done = meter, 0

    def update(self, count: int) -> None:
        self._done += count
        self._meter.report("downloading", min(self._done / max(self.total, 1), 1))

    def reset(self) -> None:
        self._done = 0

    close = reset
