"""What a runs folder holds."""

import re
import shutil
from pathlib import Path

import pandas as pd
from filelock import FileLock, Timeout

from hidekit.core.errors import HidekitError
from hidekit.runs import store
from hidekit.runs.engine import BANK, LOCKS
from hidekit.runs.records import describe


def inventory(out: Path) -> pd.DataFrame:
    """Each run's `state`, `megabytes`, `faa` and description or, if it cannot be read, why."""
    folders = sorted(
        {f.parent for name in (store.RECORD, store.MODEL) for f in out.glob(f"*/{name}")}
    )
    rows = [{"run": f.name, "megabytes": megabytes(f)} | _state(f) for f in folders]
    return pd.DataFrame(rows, columns=["run", "state", "megabytes", "faa", "about"])


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def drop_caches(out: Path) -> None:
    """Safe at any time: a run that is under way computes again what it lacks."""
    shutil.rmtree(out / BANK, ignore_errors=True)


def _state(folder: Path) -> dict[str, object]:
    try:
        done = len(store.read_model(folder, only="\0")[1])
        if (folder / store.RECORD).is_file():
            record = store.read_record(folder / store.RECORD)
            return {"state": "finished", "faa": record["faa"], "about": describe([record])}
    except HidekitError as error:
        return {"state": "unreadable", "about": str(error)}
    state = "running" if _is_locked(folder) else "stopped"
    return {"state": state, "about": f"tasks finished: {done}"}


def _is_locked(folder: Path) -> bool:
    training = re.search(r"-([0-9a-f]{10})-", folder.name)
    try:
        with FileLock(folder.parent / LOCKS / (training[1] if training else "none"), timeout=0):
            return False
    except Timeout:
        return True
