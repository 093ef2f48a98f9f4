"""Figures of how tasks use a pool of prompts."""

from collections.abc import Mapping

import pandas as pd

from hidekit.figures.accuracy import count_axis, heat_map
from hidekit.figures.canvas import Plot, legend, new_plot
from hidekit.figures.style import nth_look, plain
from hidekit.probes.pools import old_prompt_attention
from hidekit.runs.run import Runs

Frames = Mapping[str, pd.DataFrame]


def _joined(frames: Frames, label: str) -> pd.DataFrame:
    return pd.concat(frames, names=[label, None]).reset_index(0).reset_index(drop=True)


def selection_plot(frames: Frames, runs: Runs = ()) -> Plot:
    """A panel for each named `probes.prompt_selection`."""
    with new_plot(_joined(frames, "run"), runs, 2.5, len(frames), squeeze=False) as (plot, (axes,)):
        for ax, (name, frame) in zip(axes, frames.items(), strict=True):
            heat_map(100 * frame.pivot_table(index="task", columns="prompt", values="share"), ax)
            ax.set(title=plain(name), xlabel="Prompt selected (% of images)", ylabel="Task")
    return plot


def old_prompt_plot(frames: Frames, runs: Runs = ()) -> Plot:
    """For each named `probes.old_prompt_attention`: a line for each block, and the even share."""
    data, grid = _joined(frames, "stream"), {"sharey": True, "squeeze": False}
    with new_plot(data, runs, 2.4, len(frames), **grid) as (plot, (axes,)):
        for ax, (name, frame) in zip(axes, frames.items(), strict=True):
            lines = {
                f"block {block}": ax.plot(rows["task"], rows["share"], **nth_look(block - 1))[0]
                for block, rows in frame.groupby("block")
            }
            even = frame.groupby("task")["even"].first()
            (lines["even"],) = ax.plot(even.index, even, "--", color="0.3")
            ax.set(title=plain(name), xlabel="Task", ylim=(-0.03, 1))
            count_axis(ax.xaxis)
        axes[0].set_ylabel("Share on earlier components")
        legend(plot, lines, loc="outside right center")
    return plot


def component_plot(frame: pd.DataFrame, runs: Runs = (), block: int | None = None) -> Plot:
    """`probes.component_attention` in one block or in all: who attends to whom, and to the past."""
    frame = frame if block is None else frame[frame["block"] == block]
    weights = frame.pivot_table(index="task", columns="source", values="weight")
    shares = 100 * weights.div(weights.sum(axis=1), axis=0)
    old = old_prompt_attention(frame).groupby("task")[["share", "even"]].mean()
    with new_plot(frame, runs, 2.5, 2) as (plot, (left, right)):
        heat_map(shares, left, shares.max(axis=None))
        left.set(title="After the last task", xlabel="Components of task (% of row)")
        left.set_ylabel("Images of task")
        (measured,) = right.plot(old.index, old["share"], **nth_look(0))
        (even,) = right.plot(old.index, old["even"], "--", color="0.3")
        right.set(title="Just after each task", xlabel="Task", ylim=(-0.03, 1))
        right.set_ylabel("Share on earlier components")
        count_axis(right.xaxis)
        legend(right, {"measured": measured, "even": even}, loc="lower right")
    return plot
