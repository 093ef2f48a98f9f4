"""Figures of accuracy against a setting or a cost."""

import pandas as pd
from matplotlib.ticker import NullFormatter

from hidekit.figures.canvas import Plot, legend, new_plot
from hidekit.figures.methods import METRICS
from hidekit.figures.style import nth_look, plain
from hidekit.runs.run import Runs


def sweep_plot(frame: pd.DataFrame, runs: Runs) -> Plot:
    """APG's two metrics against the `value` of each `setting`."""
    panels = frame.groupby("setting", sort=False)
    with new_plot(frame, runs, 2.3, len(panels), sharey=True) as (plot, axes):
        for ax, letter, (setting, rows) in zip(axes, "ab", panels, strict=True):
            lines = {}
            for index, metric in enumerate(("average_accuracy", "last_accuracy")):
                values = rows.groupby("value")[metric].agg(["mean", "std"])
                places, spread = range(len(values)), values["std"].fillna(0)
                lines[METRICS[metric]] = ax.errorbar(
                    places, values["mean"], spread, **nth_look(index)
                )
            ax.set_xticks(places, map(str, values.index))
            ax.set(xlabel=plain(setting))
            ax.set_title(letter, loc="left", fontweight="bold")
        axes[0].set_ylabel("Accuracy (%)")
        legend(plot, lines, loc="outside upper center", ncols=2, borderpad=0)
    return plot


def cost_plot(frame: pd.DataFrame, runs: Runs) -> Plot:
    """Each `module`'s `faa`, with its standard `error`, against `probes.module_cost`."""
    costs = {"parameters": "Trained parameters per task", "milliseconds": "Training step (ms)"}
    with new_plot(frame, runs, 2.4, 2, sharey=True) as (plot, axes):
        for ax, (cost, label) in zip(axes, costs.items(), strict=True):
            points = {
                str(name): ax.errorbar(
                    row[cost], row["faa"], row["error"], ms=5, lw=0.6, **nth_look(i)
                )
                for i, (name, row) in enumerate(
                    frame.groupby("module", sort=False).mean().iterrows()
                )
            }
            ax.set_xlabel(label)
        axes[0].set(xscale="log", ylabel="FAA (%) ± standard error")
        axes[0].xaxis.set_minor_formatter(NullFormatter())
        axes[1].set_xlim(0, 1.15 * frame["milliseconds"].max())
        legend(plot, points, loc="outside upper center", ncols=5, columnspacing=0.8, borderpad=0)
    return plot


def gains_plot(frame: pd.DataFrame, runs: Runs) -> Plot:
    """Each `step`'s `gain` with its `interval`, and the `accuracy` that it reaches."""
    with new_plot(frame, runs, 1.0 + 0.3 * len(frame)) as (plot, ax):
        rows = range(len(frame))
        ax.axvline(0, color="0.6", lw=0.6)
        ax.errorbar(frame["gain"], rows, xerr=frame["interval"], fmt="o", capsize=2, lw=0.8)
        ax.set_yticks(rows, [f"{s.step}\n(to {s.accuracy:.1f}%)" for s in frame.itertuples()])
        ax.set(xlabel="Points gained, with paired 95% interval", ylim=(len(frame) - 0.5, -0.5))
    return plot
