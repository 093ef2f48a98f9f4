"""The figure of one test image."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hidekit.figures.canvas import Plot, cell, new_plot
from hidekit.figures.style import PALETTE, plain
from hidekit.probes.inspection import Inspection
from hidekit.runs.run import Runs


def attention_overlay(pixels: np.ndarray, weights: np.ndarray, ax: Axes, most: float) -> None:
    """A [side, side] attention map, shaded from 0 to `most`, over its image."""
    ax.imshow(pixels.mean(2), cmap="gray", extent=(0, 1, 0, 1))
    ax.imshow(weights, cmap="inferno", alpha=0.6, vmin=0, vmax=most, extent=(0, 1, 0, 1))
    ax.set_axis_off()


def inspection_plot(seen: Inspection, runs: Runs = ()) -> Plot:
    """The image and its attention maps, above a row for each task: probability and top classes."""
    routing = seen.task_probabilities.set_axis(["prompt", "task_probability"], axis=1)
    maps = [
        pd.DataFrame(weights).stack().rename_axis(["row", "column"]).reset_index(name="attention")
        for weights in seen.attention.values()
    ]
    maps = [frame.assign(map=name) for frame, name in zip(maps, seen.attention, strict=True)]
    data = pd.concat([seen.top_classes.merge(routing), *maps], ignore_index=True)
    lower = 0.85 + 0.14 * len(routing)
    with new_plot(data, runs, 2 + lower) as (plot, unused):
        unused.remove()
        halves = plot.add_gridspec(2, 1, height_ratios=[1.8, lower])
        top, bottom = plot.add_subfigure(halves[0]), plot.add_subfigure(halves[1])
        picture, *overlays = top.subplots(1, 3)
        picture.imshow(seen.pixels)
        title = f"{seen.label} (task {seen.task})\nlabelled {seen.predicted}"
        picture.set_title(plain(title))
        picture.set_axis_off()
        most = max(weights.max() for weights in seen.attention.values())
        for ax, (name, weights) in zip(overlays, seen.attention.items(), strict=True):
            attention_overlay(seen.pixels, weights, ax, most)
            ax.set_title(f"Attention,\n{name}")
        _rows(seen, *bottom.subplots(1, 2, sharey=True, width_ratios=[1, 5]))
    return plot


def _rows(seen: Inspection, bars: Axes, names: Axes) -> None:
    tasks = seen.task_probabilities["task"]
    colours = [PALETTE[2] if task == seen.task else PALETTE[1] for task in tasks]
    bars.barh(tasks, seen.task_probabilities["probability"], color=colours)
    bars.set_yticks(tasks, [f"true: {task}" if task == seen.task else str(task) for task in tasks])
    bars.set(xlim=(0, 1), ylim=(len(tasks) + 0.6, 0.4), xlabel="Probability", ylabel="Task")
    places = seen.top_classes["rank"].max()
    for prompt, rank, name, probability in seen.top_classes.itertuples(index=False):
        short = name if len(name) <= 13 else name[:12] + "…"
        colour = PALETTE[2] if name == seen.label else "black"
        weight = "bold" if prompt == seen.routed else "normal"
        text = f"{probability:.0%} {short}"
        cell(names, (rank - 1) / places, prompt, text, 6.5, color=colour, weight=weight)
    names.set_title("Top classes under that task's prompt\n(green: true; bold: routed)", loc="left")
    names.set_axis_off()
