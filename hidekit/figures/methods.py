"""Figures that compare methods and backbones."""

from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from hidekit.errors import check_choice
from hidekit.figures.canvas import Plot, cell, legend, new_plot
from hidekit.figures.names import method_title, title
from hidekit.figures.style import look, plain
from hidekit.runs.run import Runs, as_records

METRICS = {
    "faa": "Final accuracy (%)",
    "caa": "Cumulative accuracy (%)",
    "ffm": "Forgetting (points)",
    "new_task_accuracy": "New-task accuracy (%)",
    "task_accuracy": "Task-identity accuracy (%)",
    "average_accuracy": "APG's average over stages (%)",
    "last_accuracy": "APG's last stage (%)",
}


def results_frame(runs: Runs) -> pd.DataFrame:
    """One row for each run: its `data`, `backbone`, `method`, `seed` and metrics."""
    rows, records = [], as_records(runs)
    titles = [title(method) for method in {record["config"]["method"] for record in records}]
    for record in records:
        config = record["config"]
        twice = titles.count(title(config["method"])) > 1  # Two versions of a user's method.
        name = config["method"] if twice else method_title(config)
        place = [title(PurePath(config[key]).name) for key in ("data", "backbone")]
        rows.append([*place, name, config["seed"], *map(record.get, METRICS)])
    return pd.DataFrame(rows, columns=["data", "backbone", "method", "seed", *METRICS])


def methods_plot(runs: Runs, metric: str = "faa") -> Plot:
    """A row of bars for each method, and a panel for each backbone and data set."""
    check_choice("metric", metric, METRICS)
    frame = results_frame(runs)
    methods, several = list(frame["method"].unique()), frame["data"].nunique() > 1
    panels = frame.groupby(["data", "backbone"], sort=False)
    grid = {"sharex": True, "sharey": True, "squeeze": False}
    with new_plot(frame, runs, 0.9 + 0.16 * len(methods), len(panels), **grid) as (plot, (axes,)):
        for ax, ((data, backbone), rows) in zip(axes, panels, strict=True):
            values = rows.groupby("method")[metric].agg(["mean", "std"]).reindex(methods)
            _rows_of_bars(values, ax)
            ax.set_title(plain(f"{data}\n{backbone}" if several else backbone))
        axes[len(axes) // 2 if len(axes) % 2 else 0].set_xlabel(METRICS[metric])
        axes[0].set_yticks(range(len(methods)), map(plain, methods))
        axes[0].set_ylim(len(methods) - 0.4, -0.6)
        axes[0].margins(x=0.2)
    return plot


def _rows_of_bars(values: pd.DataFrame, ax: Axes) -> None:
    for row, (name, (mean, spread)) in enumerate(values.iterrows()):
        if np.isnan(mean):
            cell(ax, 0, row, " not run", 6, color="0.4")
            continue
        error = None if np.isnan(spread) else spread
        ax.barh(row, mean, 0.7, xerr=error, color=look(str(name))["color"], error_kw={"lw": 0.6})
        cell(ax, max(mean, 0) + (error or 0), row, f" {mean:.1f}", 6)


def _backbone_bars(rows: pd.DataFrame, ax: Axes, most: float) -> dict[str, Artist]:
    """For each `backbone`, a bar for each `method`: the mean of `value`, or "not run"."""
    backbones: Sequence[str] = list(rows["backbone"].unique())
    by_method, bars = rows.groupby("method", sort=False), {}
    width = 0.8 / len(by_method)
    for index, (name, own) in enumerate(by_method):
        values = own.groupby("backbone")["value"].agg(["mean", "std"]).reindex(backbones)
        places = np.arange(len(backbones)) - 0.4 + width * (index + 0.5)
        colour = look(str(name))["color"]
        spread = values["std"] if values["std"].notna().any() else None
        drawn = ax.bar(
            places, values["mean"], width, yerr=spread, color=colour, error_kw={"lw": 0.5}
        )
        bars[str(name)] = drawn[0]
        for place, mean in zip(places, values["mean"], strict=True):
            if np.isnan(mean):
                ax.text(place, 0.02 * most, "not run", rotation=90, ha="center", size=5.5, c="0.4")
            elif len(backbones) <= 2:
                ax.text(
                    place,
                    mean,
                    f"{mean:.{0 if most > 1 else 2}f}",
                    ha="center",
                    va="bottom",
                    size=5.5,
                )
    ax.set_xticks(range(len(backbones)), map(plain, backbones), fontsize=6)
    for label in ax.get_xticklabels() if len(backbones) > 2 else []:
        label.set(rotation=55, ha="right", rotation_mode="anchor")
    ax.set(xlim=(-0.5, len(backbones) - 0.5), ylim=(0, most))
    return bars


def study_plot(frame: pd.DataFrame, runs: Runs) -> Plot:
    """The paper's Fig. 2. `frame` has a `panel`, `measure`, `backbone`, `method` and `value`."""
    with new_plot(frame, runs, 3.7) as (plot, unused):
        unused.remove()
        axes = plot.subplot_mosaic("aaabbb;ccddee" if "b" in set(frame["panel"]) else "aaa;cde")
        entries: dict[str, Artist] = {}
        for (letter, measure), rows in frame.groupby(["panel", "measure"]):
            entries |= _backbone_bars(rows, axes[letter], 1 if letter == "c" else 100)
            axes[letter].set_ylabel(plain(measure), fontsize=7)
            axes[letter].set_title(letter, loc="left", fontweight="bold")
        legend(plot, entries, loc="outside upper center", ncols=3, columnspacing=1, borderpad=0)
    return plot
