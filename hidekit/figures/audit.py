"""The figure of what test images gain from their batch."""

import pandas as pd

from hidekit.figures.canvas import Plot, cell, legend, new_plot
from hidekit.figures.style import PALETTE
from hidekit.runs.run import Runs

_COLOURS = {"alone": PALETTE[0], "task-sorted": PALETTE[1], "shuffled": PALETTE[3]}
_FAULTS = {
    (False, False): "Neither",
    (False, True): "Voting",
    (True, False): "Mix-up",
    (True, True): "Mix-up and\nvoting",
}


def leakage_plot(frame: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`probes.leakage`. An image alone has nobody to vote with, so voting has no such bar."""
    bars, size = {}, frame["batch_size"].max()
    with new_plot(frame, runs, 2.7) as (plot, ax):
        for row in frame.itertuples():
            group = list(_FAULTS).index((row.mix_up, row.voting))
            y = group + 0.27 * (list(_COLOURS).index(row.order) - 1)
            name = "each image alone" if row.order == "alone" else f"{row.order} batches of {size}"
            (bars[name],) = ax.barh(y, row.faa, 0.25, color=_COLOURS[row.order])
            cell(ax, row.faa, y, f" {row.faa:.1f}", 6)
        ax.set_yticks(range(len(_FAULTS)), _FAULTS.values())
        ax.set(xlim=(0, 100), ylim=(3.5, -0.5), xlabel="Final accuracy (%)")
        ax.set_title("Audit: with voting or the mix-up, images borrow from their batch", wrap=True)
        legend(plot, bars, loc="outside right center")
    return plot
