"""Figures of accuracy: over a stream of tasks, and of methods side by side."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from hidekit.core.errors import HidekitError, check_choice, check_frame
from hidekit.figures.canvas import Plot, heat_map, new_plot
from hidekit.figures.intervals import dot_plot, estimates
from hidekit.figures.style import literal_style, markers, palette
from hidekit.runs import metrics
from hidekit.runs.records import Record, Runs, as_records, config_of, method_title, source_of, title

METRICS = {
    "faa": "Final accuracy (%)",
    "caa": "Cumulative accuracy (%)",
    "ffm": "Forgetting (points)",
    "bwt": "Backward transfer (points)",
    "new_task_accuracy": "New-task accuracy (%)",
    "task_accuracy": "Task-identity accuracy (%)",
    "average_accuracy": "APG's average over stages (%)",
    "last_accuracy": "APG's last stage (%)",
}


def _groups(groups: Any) -> Mapping[Any, Any]:
    """Named runs, from a dict or from the data frame that `Study.runs` gives."""
    if "variant" in getattr(groups, "columns", ()):
        return dict(list(groups.dropna(subset="run").groupby("variant", sort=False)))
    if not isinstance(groups, Mapping) or not groups:
        raise HidekitError(
            'Expected a dict of names and runs, such as {"mine": run, "lda": other}.'
        )
    return groups


def _is_matrix(value: Any) -> bool:
    """Whether this is an accuracy matrix, as an array or as rows, rather than runs."""
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], list | tuple) or _is_matrix(value[0]))
    return hasattr(value, "shape") and "run" not in getattr(value, "columns", ())


def accuracy_frame(groups: Any) -> pd.DataFrame:
    """One row for each entry of each named variant's accuracy matrices. Tasks count from 1.

    A variant is a run, a list of seeds, or an accuracy matrix that other code produced.
    """
    matrices = []
    for name, variant in _groups(groups).items():
        if _is_matrix(variant):
            matrices.append((name, 0, metrics.triangle(variant)))
        else:
            matrices += [(name, r["config"]["seed"], r["accuracy"]) for r in as_records(variant)]
    rows = [
        (name, seed, stage, task, value)
        for name, seed, matrix in matrices
        for stage, row in enumerate(matrix, 1)
        for task, value in enumerate(row, 1)
    ]
    return pd.DataFrame(rows, columns=["variant", "seed", "after_task", "task", "accuracy"])


def accuracy_curve(frame: pd.DataFrame, ax: Axes) -> None:
    """Average accuracy after each task, from an `accuracy_frame`, in a band of seeds' deviation."""
    check_frame("accuracy_frame", frame, "variant", "seed", "after_task", "accuracy")
    means = (
        frame.groupby(["variant", "seed", "after_task"], sort=False)["accuracy"]
        .mean()
        .reset_index()
    )
    looks = {"palette": palette(frame["variant"]), "markers": markers(frame["variant"])}
    with literal_style():
        sns.lineplot(
            means, x="after_task", y="accuracy", hue="variant", style="variant",
            dashes=False, errorbar="sd", ax=ax, **looks,
        )  # fmt: skip
    label = "Average accuracy (%)"
    if means.duplicated(["variant", "after_task"]).any():
        label += "\nBand: ± 1 s.d. over seeds"
    ax.set(xlabel="Tasks learned", ylabel=label)


def accuracy_matrix(frame: pd.DataFrame, ax: Axes) -> None:
    """Each task's accuracy after each task, from one variant's `accuracy_frame`."""
    check_frame("accuracy_frame", frame, "after_task", "task", "accuracy")
    heat_map(frame.pivot_table(index="after_task", columns="task", values="accuracy"), ax)
    ax.set(xlabel="Accuracy on task (%)", ylabel="Tasks learned")


def confusion_matrix(counts: pd.DataFrame, ax: Axes) -> None:
    """Counts of images by true and inferred task or class, with each row in per cent.

    The names of the frame's index and columns label the axes.
    """
    with literal_style():
        heat_map(100 * counts.div(counts.sum(axis=1), axis=0), ax)
    true, inferred = str(counts.index.name or "true"), str(counts.columns.name or "predicted")
    if (true, inferred) == ("true", "inferred"):  # `probes.task_confusion`'s.
        true, inferred = "true task", "inferred task"
    ax.set(xlabel=f"{inferred.capitalize()} (% of row)", ylabel=true.capitalize())


def overview(record: Record, pinned: Record | None = None) -> Plot:
    """One run's curve and matrix. The curve also shows `pinned`, if it is given."""
    records = [record, pinned] if pinned else [record]
    names = _tell_apart(records)
    frame = accuracy_frame(dict(zip([names[0], names[-1] + " (pinned)"], records, strict=False)))
    with new_plot(frame, records, 2.4, 2) as (plot, (left, right)):
        accuracy_curve(frame, left)
        accuracy_matrix(frame[frame["variant"] == names[0]], right)
    return plot


def _tell_apart(records: list[Record]) -> list[str]:
    """Their names, with the settings that differ if those are the same."""
    configs = [config_of(record) for record in records]
    names, (one, *_, other) = [*map(method_title, configs)], map(asdict, configs * 2)
    keys = [key for key in one if one[key] != other[key]][:3] if names[0] == names[-1] else []
    return [
        ", ".join([name, *(f"{key}={PurePath(str(getattr(c, key))).name}" for key in keys)])
        for name, c in zip(names, configs, strict=True)
    ]


def comparison(groups: Any) -> Plot:
    """The accuracy curves of named variants: each a run, a list of seeds or an accuracy matrix."""
    frame, runs = accuracy_frame(groups), []
    for variant in _groups(groups).values():
        if not _is_matrix(variant):
            runs += as_records(variant)
    with new_plot(frame, runs, 2.6) as (plot, (ax,)):
        accuracy_curve(frame, ax)
    return plot


def results_frame(runs: Runs) -> pd.DataFrame:
    """One row for each run: its `data`, `backbone`, `method`, `seed`, metrics and `source`."""
    rows, records = [], as_records(runs)
    versions = [name.partition("@")[0] for name in {r["config"]["method"] for r in records}]
    for record in records:
        config = config_of(record)
        name, short = method_title(config), config.method.partition("@")[0]
        if versions.count(short) > 1:  # Two versions of a user's method.
            name = name.replace(short, config.method, 1)
        place = title(config.data), title(config.backbone)
        rows.append([*place, name, config.seed, *map(record.get, METRICS), source_of(record)])
    return pd.DataFrame(rows, columns=["data", "backbone", "method", "seed", *METRICS, "source"])


def methods_plot(runs: Runs, metric: str = "faa") -> Plot:
    """A dot for each method, the best on top, in a panel for each backbone and data set."""
    check_choice("metric", metric, METRICS)
    check_frame("results_frame", frame := results_frame(runs))
    frame["run"], frame["setting"] = as_records(runs), frame["backbone"]
    if frame["data"].nunique() > 1:
        frame["setting"] = frame["data"] + ", " + frame["backbone"]
    storing = [bool(record.get("stores_images")) for record in frame["run"]]
    frame.loc[storing, "method"] += " (stores images)"
    means = estimates(frame, metric, by=["setting", "method"])
    order = means.groupby("method")["value"].mean().sort_values(ascending=metric == "ffm").index
    label = METRICS[metric] + (", 95% interval" if means["low"].notna().any() else "")
    return dot_plot(means, runs, y="method", col="setting", order=order, label=label)
