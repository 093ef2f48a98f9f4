"""A run's folder, as docs/runs.md describes it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from hidekit import metrics
from hidekit.config import KEYS
from hidekit.errors import HidekitError, listing
from hidekit.files import replacing, write_atomically
from hidekit.methods.base import State

FORMAT = 1
RECORD, MODEL = "record.json", "model.safetensors"
Record = dict[str, Any]


def write_record(file: Path, record: Record) -> None:
    """One line for each top-level field: easy to read and to compare."""
    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    write_atomically(file, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read_record(file: Path) -> Record:
    try:
        record = json.loads(file.read_bytes())
        _check_format(file, record["format"])
        if unknown := sorted(record["config"].keys() - set(KEYS)):
            raise HidekitError(f"{file} has newer settings ({listing(unknown)}); upgrade hidekit.")
        return with_stage_accuracy(record)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HidekitError(
            f"{file} is damaged or is not a hidekit record; delete it and run again to rebuild it."
        ) from error


def with_stage_accuracy(record: Record) -> Record:
    """APG's two metrics follow from the accuracy matrix, so a record that lacks them gains them."""
    images = list(map(sum, record["task_confusion"]))[-len(record["accuracy"]) :]
    stages = metrics.stage_accuracy(record["accuracy"], images)
    return record | {"average_accuracy": fmean(stages), "last_accuracy": stages[-1]}


def amend_record(folder: Path, change: Callable[[Record], Record]) -> None:
    with FileLock(folder / ".record.lock"):
        write_record(folder / RECORD, change(read_record(folder / RECORD)))


def records_in(out: Path) -> Iterator[tuple[Path, Record]]:
    """The finished runs under `out` whose records can be read."""
    for file in sorted(out.glob(f"*/{RECORD}")):
        with suppress(HidekitError):
            yield file.parent, read_record(file)


def write_model(folder: Path, state: State, history: list[Record]) -> None:
    """The state and the results so far go in one file, so that they cannot disagree."""
    # As arrays they are not copied, even where two share memory. Statistics can be gigabytes.
    arrays = {name: tensor.detach().contiguous().numpy() for name, tensor in state.items()}
    with replacing(folder / MODEL) as partial:
        try:
            save_file(arrays, partial, {"format": str(FORMAT), "history": json.dumps(history)})
        except SafetensorError as error:
            raise HidekitError(f"{folder / MODEL} could not be written: {error}") from error


def read_model(folder: Path, only: str = "") -> tuple[State, list[Record]]:
    """The tensors whose names start with `only`, and the scores after each task."""
    try:
        with safe_open(folder / MODEL, "pt") as file:
            metadata = file.metadata()
            _check_format(folder / MODEL, int(metadata["format"]))
            # Copies: a mapped file could not be replaced on Windows.
            names = filter(lambda name: name.startswith(only), file.keys())
            state = {name: file.get_tensor(name).clone() for name in names}
            return state, json.loads(metadata["history"])
    except (SafetensorError, FileNotFoundError) as error:
        raise HidekitError(
            f"{folder / MODEL} is missing or damaged; delete its folder and run again."
        ) from error


def _check_format(file: Path, version: int) -> None:
    if version > FORMAT:
        raise HidekitError(
            f"{file} has format {version}, but this hidekit reads up to {FORMAT}; upgrade hidekit."
        )


def portable(record: Record) -> Record:
    """The record as others should see it: with paths cut down to their last name."""
    config = dict(record["config"])
    for key in ("data", "backbone", "train_list", "test_list", "continues"):
        if Path(config.get(key) or "").is_absolute():
            config[key] = Path(config[key]).name
    return {key: value for key, value in record.items() if key != "run_dir"} | {"config": config}
