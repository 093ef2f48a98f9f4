"""Where files live, how they are named by content, and how they are written safely."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hidekit.core import progress
from hidekit.core.errors import HidekitError

_PACKAGE = Path(__file__).parents[1]


def workspace() -> Path:
    """The current folder or, from inside `notebooks/`, the one above it."""
    here = Path.cwd()
    return here.parent if here.name == "notebooks" else here


def runs_folder(out: str | Path | None = None) -> Path:
    """The folder that holds runs: `out`, else `$HIDEKIT_RUNS`, else the workspace's `runs/`."""
    folder = out or os.environ.get("HIDEKIT_RUNS") or workspace() / "runs"
    return Path(folder).expanduser().resolve()


def figures_folder() -> Path:
    """The workspace's `figures/`, also from a notebook in `notebooks/`."""
    return workspace() / "figures"


def downloads_folder() -> Path:
    """The folder that holds data sets: `$HIDEKIT_DATA`, else `~/.cache/hidekit`."""
    return Path(os.environ.get("HIDEKIT_DATA") or "~/.cache/hidekit").expanduser()


def shipped(name: str) -> Path:
    """The project's `data` or `notebooks` folder, in a wheel or in a checkout."""
    packaged = _PACKAGE / "_shipped" / name
    return packaged if packaged.is_dir() else _PACKAGE.parent / name


def digest(*parts: object) -> str:
    """A stable hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, so that `path` has its old content or its new whenever the process dies."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        usual = partial.stat().st_mode  # A writer may leave a file that only its owner can read.
        yield partial
        partial.chmod(usual)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def locked(file: Path, what: str) -> Iterator[None]:
    """Hold the lock `file`. The wait for another process can be cancelled."""
    lock, said = FileLock(file), False
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.5)
        except Timeout:
            if progress.listener.get() or not said:
                progress.say(f"Waiting for another process to finish {what}.")
            said = True
        except OSError as error:
            raise _unwritable(file, error) from error
    try:
        yield
    finally:
        lock.release()


def _unwritable(path: Path, error: OSError) -> HidekitError:
    file = next((folder for folder in path.parents if os.path.isfile(folder)), None)  # noqa: PTH113
    cause = f"{file} is a file, not a folder" if file else error.strerror or error
    return HidekitError(f"Could not write in {path.parent}: {cause}.")


def csv(frame: Any) -> bytes:
    """A data frame. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if formula else cell

    safe = frame.map(inert).rename(columns=inert)
    return safe.to_csv(index=False, lineterminator="\n", float_format="%.10g").encode()
