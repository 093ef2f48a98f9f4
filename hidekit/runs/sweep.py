"""A grid of runs, and their results as one data frame."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.files import runs_folder
from hidekit.data import arrays
from hidekit.methods import method_class, method_name
from hidekit.methods.base import without
from hidekit.runs import store
from hidekit.runs.config import KEYS, Config, configure, converted, warn_of_unread, with_protocol
from hidekit.runs.scoring import METRICS
from hidekit.runs.shelf import Shelf
from hidekit.runs.workers import Order, Outcome, carry_out, check_place

_ALWAYS = ("scale", "method", "recipe", "data", "backbone", "seed")


def sweep(
    scale: str | None = None,
    *,
    out: str | Path | None = None,
    on: str = "here",
    slurm: Mapping[str, Any] | None = None,
    callback: progress.Callback | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Run every combination of `settings`, each of which is one value or several.

    `on` is `here`, `gpus` or `slurm`, and `slurm` holds submitit's options for that. There is a row
    for each combination. One that failed has its `error` and no metrics, and stops no other.
    `callback` is as in `run`.
    """
    check_place(on, slurm)
    if callback and on != "here":
        raise HidekitError(f"A callback is called in this process, so it needs on=here, not {on}.")
    usual, points, shelf = configure(scale).as_dict(), grid(settings), Shelf(runs_folder(out))
    if len(methods := {point.get("method", usual["method"]) for point in points}) == 1:
        warn_of_unread(settings, methods)
    configs: list[Config | HidekitError] = []
    outcomes: dict[Config, Outcome] = {}
    for point in points:
        try:
            configs.append(config := configure(scale, **point))
        except HidekitError as error:
            configs.append(error)
            continue
        # A worker elsewhere would find its stored run too, but only after waiting for a GPU.
        with suppress(HidekitError):
            if on != "here" and (found := shelf.find(config)):
                outcomes[config] = found[0]
    left = [*dict.fromkeys(c for c in configs if isinstance(c, Config) and c not in outcomes)]
    with progress.calling(callback):
        outcomes |= zip(left, carry_out(list(map(Order, left)), shelf.out, on, slurm), strict=True)
    rows = [
        point | config.as_dict() | _results(outcomes[config])
        if isinstance(config, Config)
        else usual | point | _results(config)
        for point, config in zip(points, configs, strict=True)
    ]
    columns = *dict.fromkeys([*_ALWAYS, *settings]), *METRICS, "seconds", "run_dir", "error"
    return pd.DataFrame(rows, columns=columns)


def grid(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Every combination. A mistyped name or value stops it before any run starts.

    A setting that one method declares for itself is left out for the others.
    """
    axes = {key: values_of(key, given) for key, given in settings.items()}
    if "method" in axes:
        axes["method"] = [method_name(method) for method in axes["method"]]
    of_users = {
        key for name in axes.get("method", ()) for key in method_class(name).added_settings()
    }
    points = []
    for values in product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        method = method_class(point.get("method", Config.method))
        point = without(point, *of_users - {*KEYS, *method.added_settings()})
        converted(with_protocol(point), method)
        if point not in points:
            points.append(point)
    return points


def values_of(key: str, given: Any) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    if key == "data":
        each = given if several and not arrays.is_in_memory(given) else [given]
        return [arrays.save(data) if arrays.is_in_memory(data) else data for data in each]
    if not (values := list(given) if several else [given]):
        raise HidekitError(f"{key} has no values, so the grid is empty.")
    if key == "class_order" and several:  # One order is itself a list.
        return [
            tuple(map(str, v)) for v in ([values] if pd.api.types.is_scalar(values[0]) else values)
        ]
    return values


def _results(outcome: Outcome) -> dict[str, Any]:
    if not isinstance(outcome, Path):
        return {"error": str(outcome)}
    record = store.read_record(outcome / store.RECORD)
    metrics = {name: record[name] for name in METRICS}
    return metrics | {"seconds": record["seconds"]["total"], "run_dir": str(outcome)}
