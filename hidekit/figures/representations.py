"""Figures of features: embeddings, and their similarity."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from hidekit.core.errors import check_frame
from hidekit.figures.canvas import Plot, new_plot
from hidekit.figures.intervals import dots
from hidekit.figures.style import PALETTE, literal_style, markers, palette
from hidekit.runs.records import Runs, as_records

_POINTS = "features", "class", "x", "y", "separation", "method"


def embedding_scatter(
    frame: pd.DataFrame, ax: Axes, classes: Sequence[str] = ()
) -> dict[str, object]:
    """One space of `probes.embeddings`. With all of a run's `classes`, each keeps its look."""
    check_frame("probes.embeddings", frame, *_POINTS)
    names, before = [*classes, *frame["class"]], len(ax.lines)
    with literal_style():
        sns.scatterplot(
            frame, x="x", y="y", hue="class", style="class", s=10, linewidth=0,
            palette=palette(names, in_order=True), markers=markers(names), ax=ax,
        )  # fmt: skip
    ax.legend_ = None
    first = frame.iloc[0]
    score = "" if pd.isna(first["separation"]) else f"\nseparation {first['separation']:.2f}"
    ax.set(xticks=[], yticks=[], xlabel="", ylabel="")
    ax.set_title(f"{first['method']}: {first['features']}{score}")
    ax.set_box_aspect(1)
    ax.spines[:].set_visible(True)
    return {str(line.get_label()): line for line in ax.lines[before:]}


def embedding_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """Uninstructed beside instructed features, in the same colours."""
    check_frame("probes.embeddings", frame, *_POINTS)
    spaces = frame.groupby("features", sort=False)
    classes = [name for record in as_records(runs) for name in record["classes"]]
    with new_plot(frame, runs, 2.8 if len(spaces) < 3 else 2.2, len(spaces)) as (plot, axes):
        for ax, (_, rows) in zip(axes, spaces, strict=True):
            embedding_scatter(rows, ax, [*classes, *frame["class"]])
    return plot


def cka_lines(frame: pd.DataFrame, ax: Axes) -> None:
    """`probes.cka_by_block`: the mean over tasks, in a band from the least to the most."""
    check_frame("probes.cka_by_block", frame, "block", "cka")
    blocks = frame.groupby("block")["cka"].agg(["mean", "min", "max"])
    ax.plot(blocks.index, blocks["mean"], marker="o", color=PALETTE[0], label="Mean over tasks")
    band: dict[str, Any] = {"color": PALETTE[0], "alpha": 0.2, "linewidth": 0}
    ax.fill_between(blocks.index, blocks["min"], blocks["max"], label="Range over tasks", **band)
    ax.legend()
    ax.set(xlabel="Block", ylabel="CKA of the class token")


def cka_plot(by_task: pd.DataFrame, by_block: pd.DataFrame, runs: Runs = ()) -> Plot:
    """The CKA of features with and without prompts: at the output, and after each block."""
    check_frame("probes.cka_by_task", by_task, "task", "cka")
    check_frame("probes.cka_by_block", by_block, "block", "cka")
    data = pd.concat([by_task.assign(block="output"), by_block], ignore_index=True)
    tasks = by_task.assign(task="Task " + by_task["task"].astype(str))
    with new_plot(data, runs, 2.4, 2) as (plot, (left, right)):
        dots(tasks, left, x="cka", y="task", order=tasks["task"].unique(), number="{:.2f}")
        left.set_xlabel("CKA of the feature")
        cka_lines(by_block, right)
    return plot
