"""A run's folder, as docs/runs.md describes it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from hidekit.core import tensors
from hidekit.core.errors import HidekitError, listing
from hidekit.core.files import locked, write_atomically
from hidekit.core.tensors import State
from hidekit.methods.fingerprint import is_users
from hidekit.runs.config import KEYS
from hidekit.runs.migration import upgrade_model, upgrade_record
from hidekit.runs.records import Record
from hidekit.runs.scoring import with_metrics

RECORD_FORMAT, MODEL_FORMAT = 2, 2
RECORD, MODEL, EPOCHS = "record.json", "model.safetensors", ".epochs"


def write_record(file: Path, record: Record) -> None:
    """One line for each top-level field: easy to read and to compare."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    write_atomically(file, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_record(file: Path) -> Record:
    try:
        record = json.loads(file.read_bytes())
        _check_format(file, record["format"], RECORD_FORMAT)
        record = upgrade_record(record)
        unknown = sorted(record["config"].keys() - KEYS)
        if unknown and not is_users(record["config"]["method"]):
            raise HidekitError(f"{file} has newer settings ({listing(unknown)}); upgrade hidekit.")
        return with_metrics(record)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise HidekitError(
            f"{file} is damaged or is not a hidekit record; delete it and run again to rebuild it."
        ) from error


def amend_record(folder: Path, change: Callable[[Record], Record]) -> None:
    with locked(folder / ".record.lock", folder.name):
        write_record(folder / RECORD, change(read_record(folder / RECORD)))


def records_in(out: Path) -> Iterator[tuple[Path, Record]]:
    """The finished runs under `out` whose records can be read."""
    for file in sorted(out.glob(f"*/{RECORD}")):
        with suppress(HidekitError):
            yield file.parent, read_record(file)


def write_model(folder: Path, state: State, history: list[Record]) -> None:
    """The state and the results so far go in one file, so that they cannot disagree."""
    tensors.save(folder / MODEL, state, format=MODEL_FORMAT, history=history)


def read_model(folder: Path, only: str = "") -> tuple[State, list[Record]]:
    """The tensors whose names start with `only`, and the scores after each task."""
    state, notes = tensors.load(folder / MODEL, only)
    _check_format(folder / MODEL, version := notes.get("format", 0), MODEL_FORMAT)
    if version < 1:
        raise tensors.Damaged(f"{folder / MODEL} is damaged or is not a hidekit model.")
    return upgrade_model(state, version), notes["history"]


def stages_done(folder: Path) -> list[Record]:
    return read_model(folder, only="\0")[1] if (folder / MODEL).is_file() else []


def _check_format(file: Path, version: int, newest: int) -> None:
    if version > newest:
        raise HidekitError(
            f"{file} has format {version}, but this hidekit reads up to {newest}; upgrade hidekit."
        )
