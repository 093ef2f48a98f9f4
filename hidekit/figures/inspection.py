"""Figures of single test images."""

import math
import textwrap
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from hidekit.core.errors import HidekitError, check_frame
from hidekit.figures.canvas import Plot, new_plot
from hidekit.figures.style import PALETTE
from hidekit.runs.records import Runs

_ACROSS = 6


def gallery(mistakes: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`probes.mistakes`: each image under its true class and the one that it was given."""
    check_frame("probes.mistakes", mistakes, "label", "predicted", "pixels", rows=False)
    rows, data = max(1, math.ceil(len(mistakes) / _ACROSS)), mistakes.drop(columns="pixels")
    with new_plot(data, runs, 0.35 + 1.2 * rows, _ACROSS, rows) as (plot, axes):
        plot.suptitle("True class → given class" if len(mistakes) else "No mistakes", size=8)
        for ax in axes:
            ax.set_axis_off()
        for ax, mistake in zip(axes, mistakes.itertuples(), strict=False):
            ax.imshow(mistake.pixels)
            ax.set_title(f"{_short(mistake.label)}\n→ {_short(mistake.predicted)}", size=5.5)
    return plot


def inspection_plot(seen: Any, runs: Runs = ()) -> Plot:
    """`probes.inspect_image`: the image and its attention maps, above a row for each task."""
    if not hasattr(seen, "top_classes"):
        raise HidekitError(
            f"Expected what probes.inspect_image gives, not a {type(seen).__name__}."
        )
    routing = seen.task_probabilities.set_axis(["prompt", "task_probability"], axis=1)
    maps = [
        pd.DataFrame(weights)
        .stack()
        .rename_axis(["row", "column"])
        .reset_index(name="attention")
        .assign(map=name)
        for name, weights in seen.attention.items()
    ]
    data = pd.concat([seen.top_classes.merge(routing), *maps], ignore_index=True)
    lower = 0.85 + 0.14 * len(routing)
    with new_plot(data, runs, 2 + lower) as (plot, (unused,)):
        unused.remove()
        halves = plot.add_gridspec(2, 1, height_ratios=[1.8, lower])
        top, bottom = plot.add_subfigure(halves[0]), plot.add_subfigure(halves[1])
        picture, *overlays = top.subplots(1, 3)
        picture.imshow(seen.pixels)
        picture.set_title(
            textwrap.fill(f"{seen.label} (task {seen.task}), labelled {seen.predicted}", 20)
        )
        picture.set_axis_off()
        most = max(weights.max() for weights in seen.attention.values())
        for ax, (name, weights) in zip(overlays, seen.attention.items(), strict=True):
            ax.imshow(seen.pixels.mean(2), cmap="gray", extent=(0, 1, 0, 1))
            ax.imshow(weights, cmap="inferno", alpha=0.6, vmin=0, vmax=most, extent=(0, 1, 0, 1))
            ax.set_title(f"Block {seen.block},\n{name}")
            ax.set_axis_off()
        _rows(seen, *bottom.subplots(1, 2, sharey=True, width_ratios=[1, 6]))
    return plot


def _rows(seen: Any, bars: Axes, names: Axes) -> None:
    tasks = seen.task_probabilities["task"]
    colours = [PALETTE[2] if task == seen.task else PALETTE[1] for task in tasks]
    bars.barh(tasks, seen.task_probabilities["probability"], color=colours)
    bars.set_yticks(tasks, [f"true: {task}" if task == seen.task else str(task) for task in tasks])
    bars.set(xlim=(0, 1), ylim=(len(tasks) + 0.6, 0.4), xlabel="P(task)")
    places = seen.top_classes["rank"].max()
    for prompt, rank, name, probability in seen.top_classes.itertuples(index=False):
        looks: Any = {"size": 6, "va": "center", "in_layout": False}
        looks["color"] = PALETTE[2] if name == seen.label else "black"
        looks["weight"] = "bold" if prompt == seen.routed else "normal"
        names.text((rank - 1) / places, prompt, f"{probability:.0%} {_short(name)}", **looks)
    names.set_title("Top classes under each task's prompt\n(green: true; bold: routed)", loc="left")
    names.set_axis_off()


def _short(name: str) -> str:
    return name if len(name) <= 11 else name[:10] + "…"
