"""Figures of features: embeddings, and their similarity."""

from collections.abc import Sequence

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from hidekit.core.errors import check_frame
from hidekit.figures.canvas import Plot, new_plot
from hidekit.figures.style import PALETTE, literal_style, markers, palette
from hidekit.runs.records import Runs, as_records

_EMBEDDED = "probes.embeddings", "features", "class", "x", "y", "separation", "method"


def embedding_scatter(
    frame: pd.DataFrame, ax: Axes, classes: Sequence[str] = ()
) -> dict[str, object]:
    """One space of `probes.embeddings`. With all of a run's `classes`, each keeps its look."""
    check_frame(_EMBEDDED[0], frame, *_EMBEDDED[1:])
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
    ax.spines[:].set_visible(True)
    return {str(line.get_label()): line for line in ax.lines[before:]}


def embedding_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """Uninstructed beside instructed features, in the same colours."""
    check_frame(_EMBEDDED[0], frame, *_EMBEDDED[1:])
    spaces = frame.groupby("features", sort=False)
    classes = [name for record in as_records(runs) for name in record["classes"]]
    with new_plot(frame, runs, 2.8 if len(spaces) < 3 else 2.2, len(spaces)) as (plot, axes):
        for ax, (_, rows) in zip(axes, spaces, strict=True):
            embedding_scatter(rows, ax, [*classes, *frame["class"]])
    return plot


def cka_lines(frame: pd.DataFrame, ax: Axes) -> None:
    """`probes.cka_by_block`: the mean over tasks, in a band from the least to the most."""
    check_frame("probes.cka_by_block", frame, "block", "cka")
    sns.lineplot(frame, x="block", y="cka", errorbar=("pi", 100), marker="o", ax=ax)
    ax.set(xlabel="Block", ylabel="CKA of the class token", ylim=(0, 1.02))


def cka_plot(by_task: pd.DataFrame, by_block: pd.DataFrame, runs: Runs = ()) -> Plot:
    check_frame("probes.cka_by_task", by_task, "task", "cka")
    check_frame("probes.cka_by_block", by_block, "block", "cka")
    data = pd.concat([by_task.assign(block="output"), by_block], ignore_index=True)
    with new_plot(data, runs, 2.2, 2) as (plot, (left, right)):
        sns.barplot(by_task, x="task", y="cka", color=PALETTE[0], native_scale=True, ax=left)
        left.set(xlabel="Task", ylabel="CKA of the feature", ylim=(0, 1.02))
        cka_lines(by_block, right)
    return plot
