"""Figures of what prompts do: who attends to them, who selects them, and where errors arise."""

from collections.abc import Mapping

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from hidekit.core.errors import HidekitError, check_frame
from hidekit.figures.canvas import Plot, heat_map, new_plot, wrapped
from hidekit.figures.intervals import difference_plot
from hidekit.figures.style import PALETTE
from hidekit.runs.metrics import CAUSES, share_on_earlier
from hidekit.runs.records import Runs

Frames = Mapping[str, pd.DataFrame]


def attention_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`probes.prompt_attention`, averaged over tasks."""
    check_frame("probes.prompt_attention", frame, "block", "head", "mass", "uniform")
    with new_plot(frame, runs, 2.2) as (plot, (ax,)):
        table = 100 * frame.pivot_table(index="block", columns="head", values="mass")
        heat_map(table, ax, table.max(axis=None))
        even = 100 * frame["uniform"].iloc[0]
        ax.set(
            xlabel="Head", ylabel="Block", title=f"Attention on the prefix (%; even: {even:.0f})"
        )
    return plot


def _joined(frames: Frames, label: str, probe: str, *columns: str) -> pd.DataFrame:
    if not isinstance(frames, Mapping) or not frames:
        raise HidekitError(f'Expected a dict of named results, such as {{"mine": {probe}(run)}}.')
    for frame in frames.values():
        check_frame(probe, frame, *columns)
    return pd.concat(frames, names=[label, None]).reset_index(0).reset_index(drop=True)


def selection_plot(frames: Frames, runs: Runs = ()) -> Plot:
    """A panel for each named `probes.prompt_selection`."""
    data = _joined(frames, "variant", "probes.prompt_selection", "task", "prompt", "share")
    with new_plot(data, runs, 2.5, len(frames)) as (plot, axes):
        for ax, (name, frame) in zip(axes, frames.items(), strict=True):
            heat_map(100 * frame.pivot_table(index="task", columns="prompt", values="share"), ax)
            ax.set(title=name, xlabel="Prompt selected (% of images)", ylabel="Task")
    return plot


def _old_shares(frame: pd.DataFrame, ax: Axes) -> None:
    blocks = "block " + frame["block"].astype(str)
    sns.lineplot(
        frame,
        x="task",
        y="share",
        hue=blocks,
        style=blocks,
        markers=True,
        dashes=False,
        errorbar=None,
        ax=ax,
    )
    sns.lineplot(
        frame, x="task", y="even", ls="--", color="0.3", label="even share", errorbar=None, ax=ax
    )
    ax.set(xlabel="Task", ylabel="Share on earlier\ncomponents", ylim=(-0.03, 1))


def old_prompt_plot(frames: Frames, runs: Runs = ()) -> Plot:
    """For each named `probes.old_prompt_attention`: a line for each block, and the even share."""
    data = _joined(
        frames, "stream", "probes.old_prompt_attention", "task", "block", "share", "even"
    )
    with new_plot(data, runs, 2.4, len(frames), sharey=True) as (plot, axes):
        for ax, (name, frame) in zip(axes, frames.items(), strict=True):
            _old_shares(frame, ax)
            ax.set_title(name)
    return plot


def component_plot(frame: pd.DataFrame, runs: Runs = (), block: int | None = None) -> Plot:
    """`probes.component_attention` in one block or in all: who attends to whom, and to the past."""
    check_frame("probes.component_attention", frame, "task", "block", "source", "weight")
    where = "All blocks"
    if block is not None:
        frame, where = frame[frame["block"] == block], f"Block {block}"
    if frame.empty:
        raise HidekitError(f"Block {block} has no components.")
    weights = frame.pivot_table(index="task", columns="source", values="weight")
    shares = 100 * weights.div(weights.sum(axis=1), axis=0)
    with new_plot(frame, runs, 2.6, 2) as (plot, (left, right)):
        heat_map(shares, left, shares.max(axis=None))
        left.set(xlabel="Components of task (% of row)", ylabel="Images of task")
        left.set_title(f"{where}, after the last task")
        _old_shares(share_on_earlier(frame), right)
        right.set_title(f"{where}, just after each task")
    return plot


def decomposition_plot(table: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`table` has a row of `probes.decomposition` for each variant."""
    check_frame("a row of probes.decomposition for each variant", table, "H_TAP", *CAUSES)
    data = table.rename_axis("variant").reset_index().astype({"variant": str})
    panels = {"Loss (nats)": ("H_WTP", "H_TII"), "Errors (% of test images)": CAUSES}
    colours = iter([PALETTE[index] for index in (5, 3, 4, 1, 0)])
    with new_plot(data, runs, 1.5 + 0.2 * len(data), 2, sharey=True) as (plot, axes):
        for ax, (label, parts) in zip(axes, panels.items(), strict=True):
            total = pd.Series(0.0, data.index)
            for part in parts:
                bars = ax.barh(data.index, data[part], 0.6, total, color=next(colours))
                bars[0].set_label(part)
                total += data[part]
            ax.set_yticks(data.index, [wrapped(name) for name in data["variant"]])
            ax.set(xlabel=label, ylim=(len(data) - 0.5, -0.5))
        axes[0].plot(data["H_TAP"], data.index, "D", color="black", label="H_TAP")
        axes[1].bar_label(bars, [f"{value:.1f}" for value in total], padding=2, size=7)
        axes[1].set_xlim(0, 1.15 * max(total.max(), 1))
    return plot


def leakage_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`probes.leakage`: what each way of borrowing from the test batch adds to final accuracy."""
    columns = "mix_up", "voting", "order", "faa", "difference", "low", "high"
    check_frame("probes.leakage", frame, *columns)
    faults = {
        (False, True): "Voting",
        (True, False): "Prompt swap",
        (True, True): "Swap and voting",
    }
    rows = frame[frame["mix_up"] | frame["voting"]].copy()
    rows["depends_on_batch"] = rows["order"] != "alone"
    batches = (rows["order"] + " batches").where(rows["depends_on_batch"], "tested alone")
    fault = [faults[pair] for pair in zip(rows["mix_up"], rows["voting"], strict=True)]
    rows["variant"] = pd.Series(fault, rows.index) + ",\n" + batches
    alone = (frame["faa"] - frame["difference"]).iloc[0]
    label = "Gain in final accuracy (points, 95% interval for this run)"
    plot = difference_plot(rows, runs, label=label)
    plot.axes[0].set_title(f"With neither: {alone:.1f}%. Batches of {frame['batch_size'].max()}.")
    plot.data = frame  # With the rows that the gains are measured from.
    return plot
