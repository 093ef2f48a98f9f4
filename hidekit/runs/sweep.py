"""A grid of runs, and their results as one data frame."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from hidekit.config import KEYS, SCALES, Config, configure
from hidekit.errors import HidekitError, check_choice
from hidekit.files import runs_folder
from hidekit.runs import store
from hidekit.runs.engine import Job
from hidekit.runs.workers import Order, Outcome, carry_out, check_place
from hidekit.validation import with_protocol

_ALWAYS = ("scale", "method", "recipe", "data", "backbone", "seed")
_METRICS = "faa", "caa", "ffm", "new_task_accuracy", "task_accuracy"
_METRICS_OF_APG = "average_accuracy", "last_accuracy"
_COLUMNS = (*_METRICS, *_METRICS_OF_APG, "seconds", "run_dir", "error")


def sweep(
    scale: str | None = None,
    *,
    out: str | Path | None = None,
    on: str = "here",
    slurm: Mapping[str, Any] | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Run every combination of `settings`, each of which is one value or several.

    `on` is `here`, `gpus` or `slurm`, and `slurm` holds submitit's options for that. There is a row
    for each combination. One that failed has its `error` and no metrics, and stops no other.
    """
    check_place(on, slurm)
    if scale is not None:
        check_choice("scale", scale, SCALES)
    axes, folder = {key: _values(key, given) for key, given in settings.items()}, runs_folder(out)
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    configs = [_configure(scale, point) for point in points]
    # A worker elsewhere would find its stored run too, but only after waiting for a GPU.
    stored = [record for _, record in store.records_in(folder)] if on != "here" else []
    precisions = {(Config(**record["config"]).key(), record["precision"]) for record in stored}
    outcomes: dict[Config, Outcome | None] = {
        config: _finished(config, precisions, folder)
        for config in configs
        if isinstance(config, Config)
    }
    left = [config for config, outcome in outcomes.items() if outcome is None]
    outcomes |= zip(left, carry_out(list(map(Order, left)), folder, on, slurm), strict=True)
    rows = [
        point | asdict(config) | _results(outcomes[config])
        if isinstance(config, Config)
        else asdict(configure(scale)) | point | _results(config)
        for point, config in zip(points, configs, strict=True)
    ]
    return pd.DataFrame(rows, columns=[*dict.fromkeys([*_ALWAYS, *axes]), *_COLUMNS])


def _values(key: str, given: Any) -> list[Any]:
    """An axis of the grid. A mistyped name or value stops the sweep before any run starts."""
    check_choice("setting", key, (*KEYS, "protocol"))
    several = isinstance(given, Iterable) and not isinstance(given, str)
    if not (values := list(dict.fromkeys(given)) if several else [given]):
        raise HidekitError(f"{key} has no values, so the grid is empty.")
    for value in values:
        Config(**with_protocol({key: value}))
    return values


def _configure(scale: str | None, point: dict[str, Any]) -> Config | HidekitError:
    try:
        return configure(scale, **point)
    except HidekitError as error:
        return error


def _finished(config: Config, precisions: set[tuple[str, str]], out: Path) -> Path | None:
    """The stored run, checked against today's data and weights, without needing its device."""
    key = config.key()
    for precision in sorted(precision for own, precision in precisions if own == key):
        with suppress(HidekitError):
            if config.precision in ("auto", precision):
                job = Job(replace(config, device="cpu", precision=precision), out)  # type: ignore[arg-type]
                if job.finished:
                    return job.folder
    return None


def _results(outcome: Outcome | None) -> dict[str, Any]:
    if not isinstance(outcome, Path):
        return {"error": str(outcome)}
    record = store.read_record(outcome / store.RECORD)
    metrics = {name: record[name] for name in (*_METRICS, *_METRICS_OF_APG)}
    return metrics | {"seconds": record["seconds"]["total"], "run_dir": str(outcome)}
