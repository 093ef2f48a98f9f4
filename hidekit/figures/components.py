"""Figures of the three components: what each contributes, and where the errors come from."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from hidekit.figures.accuracy import Groups, accuracy_frame, all_records, curves, heat_map
from hidekit.figures.canvas import Plot, legend, new_plot
from hidekit.figures.style import PALETTE, plain
from hidekit.probes.hierarchy import CAUSES
from hidekit.runs.run import Runs


def components_plot(learners: Groups, routers: Groups) -> Plot:
    """The paper's Fig. 4: (a) accuracy on each new task, and (b) task-identity accuracy."""
    new = accuracy_frame(learners).query("task == after_task").drop(columns="task")
    identity = pd.DataFrame(
        {"variant": name, "seed": record["config"]["seed"], "after_task": stage, "accuracy": value}
        for name, records in routers.items()
        for record in records
        for stage, value in enumerate(record["task_accuracy_curve"], 1)
    )
    panels = {"New-task accuracy (%)": new, "Task-identity accuracy (%)": identity}
    data = pd.concat([frame.assign(measure=name) for name, frame in panels.items()])
    with new_plot(data, all_records({**learners, **routers}), 2.3, 2) as (plot, axes):
        for ax, letter, (name, frame) in zip(axes, "ab", panels.items(), strict=True):
            legend(ax, curves(frame, "after_task", "accuracy", ax))
            ax.set(xlabel="Tasks learned", ylabel=name)
            ax.set_title(letter, loc="left", fontweight="bold")
    return plot


def confusion_matrix(counts: pd.DataFrame, ax: Axes) -> None:
    """`probes.task_confusion`, with each row in per cent."""
    heat_map(100 * counts.div(counts.sum(axis=1), axis=0), ax)
    ax.set(xlabel="Inferred task (% of row)", ylabel="True task")


def confusion_plot(groups: Groups) -> Plot:
    """Each router's confusion matrix after the last task, in its first run."""
    tables, first = {}, {name: records[:1] for name, records in groups.items()}
    for name, (record,) in first.items():
        tasks = range(1, len(record["task_confusion"]) + 1)
        tables[name] = pd.DataFrame(record["task_confusion"], tasks, tasks)
    data = pd.concat(tables, names=["variant", "true_task"]).reset_index()
    with new_plot(data, all_records(first), 2.6, len(tables), squeeze=False) as (plot, (axes,)):
        for ax, (name, table) in zip(axes, tables.items(), strict=True):
            confusion_matrix(table, ax)
            ax.set_title(plain(name))
    return plot


def stacked_bars(table: pd.DataFrame, ax: Axes, colours: Sequence[str]) -> dict[str, object]:
    """A horizontal bar for each row of `table`, with a segment for each column."""
    starts, rows = table.cumsum(axis=1) - table, np.arange(len(table))
    bars = {
        str(name): ax.barh(rows, table[name], 0.6, starts[name], color=colour)
        for name, colour in zip(table, colours, strict=False)
    }
    ax.set_yticks(rows, [plain(name) for name in table.index])
    ax.yaxis.set_inverted(True)
    return dict(bars)


def decomposition_plot(table: pd.DataFrame, runs: Runs = ()) -> Plot:
    """`table` has a row of `probes.decomposition` for each variant."""
    data = table.rename_axis("variant").reset_index()
    with new_plot(data, runs, 2.6, 2, sharey=True) as (plot, (left, right)):
        entries = stacked_bars(table[["H_WTP", "H_TII"]], left, (PALETTE[3], PALETTE[5]))
        (entries["H_TAP"],) = left.plot(table["H_TAP"], np.arange(len(table)), "kD")
        entries |= stacked_bars(table[list(CAUSES)], right, (PALETTE[0], PALETTE[1], PALETTE[4]))
        legend(plot, entries, loc="outside upper right", ncols=2, labelspacing=0.2)
        left.set_xlabel("Loss (nats)")
        right.set_xlabel("Errors (%)")
    return plot
