"""Figures of accuracy: over a stream of tasks, and of methods side by side."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from hidekit.core.errors import HidekitError, check_choice, check_frame
from hidekit.figures.canvas import Plot, heat_map, new_plot
from hidekit.figures.intervals import dot_plot, estimates, ranked
from hidekit.figures.names import full_name
from hidekit.figures.style import literal_style, markers, palette
from hidekit.runs import metrics
from hidekit.runs.records import (
    Record,
    Runs,
    as_records,
    config_of,
    method_title,
    source_of,
    task_source,
    title,
)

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
    configs = [config_of(each) for each in records]
    name = full_name(configs[0], configs[1:])
    curves = {name: record}
    if pinned:
        curves[f"{full_name(configs[1], configs[:1])} (pinned)"] = pinned
    frame = accuracy_frame(curves)
    with new_plot(frame, records, 2.4, 2) as (plot, (left, right)):
        accuracy_curve(frame, left)
        accuracy_matrix(frame[frame["variant"] == name], right)
    return plot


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
    """One row for each run: its `data`, `backbone`, `method`, `seed`, metrics and `source`.

    Runs share the name of their `method` only if they differ in nothing but the seed.
    """
    rows, records = [], as_records(runs)
    configs = [config_of(record) for record in records]
    places = [(c.data, c.backbone, method_title(c)) for c in configs]
    for record, config, place in zip(records, configs, places, strict=True):
        alike = [other for other, at in zip(configs, places, strict=True) if at == place]
        name = full_name(config, alike, ignore=["seed"])
        if len({other.method for other in alike}) > 1:  # Two versions of a user's method.
            name = name.replace(config.method.partition("@")[0], config.method, 1)
        about = title(config.data), title(config.backbone), name, config.seed
        rows.append([*about, *map(record.get, METRICS), source_of(record)])
    return pd.DataFrame(rows, columns=["data", "backbone", "method", "seed", *METRICS, "source"])


def methods_plot(runs: Runs, metric: str = "faa") -> Plot:
    """A dot for each method, the best on top, in a panel for each backbone and data set."""
    check_choice("metric", metric, METRICS)
    check_frame("results_frame", frame := results_frame(runs))
    frame["run"], frame["setting"] = as_records(runs), frame["backbone"]
    if frame["data"].nunique() > 1:
        frame["setting"] = frame["data"] + ", " + frame["backbone"]
    if metric == "task_accuracy":  # A router's choice is not the predicted class's task.
        frame["setting"] += [f",\ntask {task_source(config_of(r))}" for r in frame["run"]]
    storing = [bool(record.get("stores_images")) for record in frame["run"]]
    frame.loc[storing, "method"] += " (stores images)"
    means = estimates(frame, metric, by=["setting", "method"])
    order = ranked(means, "value", "method", "setting", ascending=metric == "ffm")
    label = METRICS[metric] + (", 95% interval" if means["low"].notna().any() else "")
    return dot_plot(means, runs, y="method", col="setting", order=order, label=label)
