"""Figures of accuracy over a stream of tasks."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from hidekit.figures.canvas import Plot, cell, legend, new_plot
from hidekit.figures.names import method_title
from hidekit.figures.style import look, plain
from hidekit.runs.run import Runs, as_records
from hidekit.runs.store import Record

Groups = Mapping[str, Sequence[Record]]
"""The records, one per seed, of each named variant."""


_ABOVE = {"loc": "outside upper left", "borderpad": 0, "labelspacing": 0.2}
_PINNED = " (pinned)"


def all_records(groups: Mapping[Any, Runs]) -> list[Record]:
    return [record for runs in groups.values() for record in as_records(runs)]


def accuracy_frame(groups: Mapping[str, Runs]) -> pd.DataFrame:
    """One row for each entry of each named variant's accuracy matrices. Tasks count from 1."""
    rows = [
        (name, record["config"]["seed"], stage, task, value)
        for name, runs in groups.items()
        for record in as_records(runs)
        for stage, row in enumerate(record["accuracy"], 1)
        for task, value in enumerate(row, 1)
    ]
    return pd.DataFrame(rows, columns=["variant", "seed", "after_task", "task", "accuracy"])


def count_axis(axis: Axis) -> None:
    """Ticks at whole numbers, as many as there is room for."""
    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def curves(frame: pd.DataFrame, x: str, y: str, ax: Axes) -> dict[str, Artist]:
    """A line for each `variant`: the mean over `seed`s of `y`, in a band of one deviation."""
    lines: dict[str, Artist] = {}
    for name, rows in frame.groupby("variant", sort=False):
        by_seed = rows.groupby([x, "seed"])[y].mean().groupby(x)
        mean, spread = by_seed.mean(), by_seed.std().fillna(0)
        style = look(str(name).removesuffix(_PINNED))
        dashes = "--" if str(name).endswith(_PINNED) else "-"
        (lines[str(name)],) = ax.plot(mean.index, mean, dashes, label=plain(name), **style)
        ax.fill_between(
            mean.index, mean - spread, mean + spread, color=style["color"], alpha=0.15, lw=0
        )
    count_axis(ax.xaxis)
    return lines


def _average_curves(frame: pd.DataFrame, ax: Axes) -> dict[str, Artist]:
    ax.set(xlabel="Tasks learned", ylabel="Average accuracy (%)")
    return curves(frame, "after_task", "accuracy", ax)


def accuracy_curve(frame: pd.DataFrame, ax: Axes) -> None:
    """Average accuracy after each task, from an `accuracy_frame`."""
    legend(ax, _average_curves(frame, ax))


def heat_map(table: pd.DataFrame, ax: Axes, most: float = 100) -> None:
    """`table`, whose rows and columns count from 1, shaded from 0 to `most` per cent."""
    values = table.to_numpy(dtype=float)
    rows, columns = values.shape
    edges = np.arange(columns + 1) + 0.5, np.arange(rows + 1) + 0.5
    mesh = ax.pcolormesh(*edges, values, cmap="cividis", vmin=0, vmax=most)
    ax.invert_yaxis()
    count_axis(ax.xaxis)
    count_axis(ax.yaxis)
    if max(rows, columns) > 12:
        ax.figure.colorbar(mesh, ax=ax)
        return
    for row, column in np.argwhere(np.isfinite(values)):
        value = values[row, column]
        ink = "black" if value > 0.55 * most else "white"
        cell(ax, column + 1, row + 1, f"{value:.0f}", 5.5, color=ink, ha="center")


def accuracy_matrix(frame: pd.DataFrame, ax: Axes) -> None:
    """Each task's accuracy after each task, from one variant's `accuracy_frame`."""
    table = frame.pivot_table(index="after_task", columns="task", values="accuracy")
    heat_map(table.reindex(range(1, frame["after_task"].max() + 1)), ax)
    ax.set(xlabel="Accuracy on task (%)", ylabel="Tasks learned")


def overview(record: Record, pinned: Record | None = None) -> Plot:
    """One run's curve and matrix. The curve also shows `pinned`, if it is given."""
    name = method_title(record["config"])
    groups = {name: [record]}
    if pinned:
        name, other = _tell_apart(record["config"], pinned["config"])
        groups = {name: [record], other + _PINNED: [pinned]}
    frame = accuracy_frame(groups)
    with new_plot(frame, all_records(groups), 2.4, 2) as (plot, (left, right)):
        legend(plot, _average_curves(frame, left), **_ABOVE)
        accuracy_matrix(frame[frame["variant"] == name], right)
    return plot


def _tell_apart(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Both variants' names, with the differences that those leave out."""
    details = {"statistics": "{}", "backbone": "{}", "seed": "seed {}"}
    if one["cr_weight"] and other["cr_weight"]:
        details["cr_weight"] = "λ={}"
    keys = [key for key in details if one[key] != other[key]]
    return [
        ", ".join([method_title(c), *(details[k].format(PurePath(str(c[k])).name) for k in keys)])
        for c in (one, other)
    ]


def comparison(groups: Mapping[str, Runs]) -> Plot:
    """The accuracy curves of named variants, each a run or a list of runs with different seeds."""
    frame = accuracy_frame(groups)
    with new_plot(frame, all_records(groups), 2.6) as (plot, ax):
        legend(plot, _average_curves(frame, ax), ncols=2, **_ABOVE)
    return plot
