"""The Python that a widget shows. It reads results, and never trains."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hidekit.core.files import runs_folder
from hidekit.runs import store
from hidekit.runs.records import SHIPPED, Record, config_of, source_of

_MOVABLE = ("backbone", "data")
_OF_READOUT = ("router", "head", "statistics")


def keywords(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in settings.items())


def opening(record: Record) -> str:
    """The call that gives this record's run. A readout kept in memory varies its stored run."""
    config, folder = config_of(record), Path(record["run_dir"])
    if source_of(record) == SHIPPED:
        out = {} if folder.parent == runs_folder() else {"out": str(folder.parent)}
        return f"hidekit.study.recorded({keywords(config.changes() | out)})"

    stored = config_of(store.read_record(folder / store.RECORD)).as_dict()
    changed = {key: value for key, value in config.as_dict().items() if stored.get(key) != value}
    moved = {k: v for k, v in changed.items() if k in _MOVABLE}
    readout = {k: v for k, v in changed.items() if k in _OF_READOUT}
    arguments = ", ".join(filter(None, [repr(os.path.relpath(folder)), keywords(moved)]))
    call = f"hidekit.load({arguments})"
    return f"{call}.vary({keywords(readout)})" if readout else call
