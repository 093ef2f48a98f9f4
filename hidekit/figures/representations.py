"""Figures of features: embeddings, their similarity, and attention to prompts."""

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from hidekit.figures.accuracy import count_axis, heat_map
from hidekit.figures.canvas import Plot, legend, new_plot
from hidekit.figures.style import PALETTE, nth_look, plain
from hidekit.runs.run import Runs

_LEGEND_MOST = 20


def embedding_scatter(frame: pd.DataFrame, ax: Axes) -> dict[str, Artist]:
    """One space of `probes.embeddings`. A class's look follows its order of first appearance."""
    points: dict[str, Artist] = {}
    for index, (name, rows) in enumerate(frame.groupby("class", sort=False)):
        points[str(name)] = ax.scatter(rows["x"], rows["y"], s=9, lw=0, **nth_look(index))
    first = frame.iloc[0]
    score = "" if pd.isna(first["separation"]) else f"\nseparation {first['separation']:.2f}"
    ax.set(title=plain(f"{first['method']}: {first['features']}{score}"), xticks=[], yticks=[])
    ax.spines[:].set_visible(True)
    return points


def embedding_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """Uninstructed beside instructed features, in the same colours."""
    spaces = frame.groupby("features", sort=False)
    with new_plot(frame, runs, 2.6 if len(spaces) < 3 else 1.9, len(spaces), squeeze=False) as (
        plot,
        (axes,),
    ):
        for ax, (_, rows) in zip(axes, spaces, strict=True):
            points = embedding_scatter(rows, ax)
            ax.title.set_fontsize(8 if len(spaces) < 3 else 6.5)
        if len(points) <= _LEGEND_MOST:
            style = {"fontsize": 6, "handletextpad": 0, "labelspacing": 0.25, "borderpad": 0}
            legend(plot, points, loc="outside right center", **style)
    return plot


def cka_lines(frame: pd.DataFrame, ax: Axes) -> None:
    """`probes.cka_by_block`: a grey line for each task, under their mean."""
    table = frame.pivot_table(index="block", columns="task", values="cka")
    each = ax.plot(table.index, table.to_numpy(), color="0.7", lw=0.6)
    (mean,) = ax.plot(table.index, table.mean(axis=1), "o-", color=PALETTE[0])
    legend(ax, {"mean": mean, "each task": each[0]}, loc="lower right")
    ax.set(xlabel="Block", ylabel="CKA of the class token", ylim=(0, 1.02))
    count_axis(ax.xaxis)


def cka_plot(by_task: pd.DataFrame, by_block: pd.DataFrame, runs: Runs = ()) -> Plot:
    data = pd.concat([by_task.assign(block="output"), by_block], ignore_index=True)
    with new_plot(data, runs, 2.2, 2) as (plot, (left, right)):
        left.bar(by_task["task"], by_task["cka"], color=PALETTE[0])
        left.set(xlabel="Task", ylabel="CKA of the feature", ylim=(0, 1.02))
        count_axis(left.xaxis)
        cka_lines(by_block, right)
    return plot


def attention_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`probes.prompt_attention`, averaged over tasks."""
    with new_plot(frame, runs, 2.2) as (plot, ax):
        table = 100 * frame.pivot_table(index="block", columns="head", values="mass")
        heat_map(table, ax, table.max(axis=None))
        even = 100 * frame["uniform"].iloc[0]
        ax.set(
            xlabel="Head", ylabel="Block", title=f"Attention on the prefix (%; even: {even:.0f})"
        )
    return plot
