"""From the accuracy that an image gets alone to the one that the HiDe-Prompt paper reports."""

from statistics import fmean

import pandas as pd
from matplotlib.axes import Axes

from hidekit import figures, probes
from hidekit.data.stream import class_ranges
from hidekit.methods.presets import Values
from hidekit.runs.comparing import compare
from hidekit.runs.records import Record, title
from hidekit.runs.run import Run
from hidekit.study.definitions import Drawn, Figure, figure
from hidekit.study.findings import Findings, judge_gains
from hidekit.study.grid import Grid
from hidekit.study.scope import Scope
from hidekit.study.tables import paper_values

ON_BATCH = "A value as published depends on the test batch, which holds one task's images."
_WHOLE, _PUBLISHED = "All training images", " as published"
_SWAPPED, _NEIGHBOURS = "Trained with the prompt swap", "Its neighbours' prompts"
_UNEXPLAINED = "Unexplained"


def published_record(run: Run, column: str = "correct") -> Record:
    """The run's record, with the final accuracy that `probes.as_published` measures."""
    correct = probes.as_published(run)[column].tolist()
    tasks = class_ranges(run.record["task_sizes"])
    marks = ["".join(correct[label] for label in labels) for labels in tasks]
    faa = fmean(100 * task.count("1") / len(task) for task in marks)
    return run.record | {"correct": correct, "faa": faa}


@figure("gap", optional_at=["laptop", "overnight"])
def gap(study: Scope) -> Figure:
    """Each step changes one thing, and keeps the changes before it."""
    limit = study.config.train_per_class
    alone: dict[str, Values] = {f"{limit} images a class" if limit else _WHOLE: {}}
    if study.scale == "overnight":
        alone[_WHOLE] = {"train_per_class": None}
    published = {name + _PUBLISHED: settings for name, settings in alone.items()}
    grid = Grid(
        alone | published,
        method="hide",
        backbone=study.backbones("sup-21k", "dino-1k", also=["dino-1k"]),
        probes=[probes.as_published],
        probed=published,
    )

    def draw(results: pd.DataFrame) -> Drawn:
        named = results.assign(variant=title("hide"))
        results = results.assign(paper=paper_values(named, "1"))
        each = [_steps(rows) for _, rows in results.groupby("backbone", sort=False)]
        steps = pd.concat(each, ignore_index=True)
        order = list(max(each, key=len)["step"])
        height = 1.05 + 0.27 * len(order)
        with figures.new_plot(steps, results, height, len(each), sharex=True, sharey=True) as made:
            plot, axes = made
            for ax, rows in zip(axes, each, strict=True):
                _draw_steps(rows, order, ax)
        return plot, _judge_steps(steps, results)

    return Figure(grid, draw)


def _records(results: pd.DataFrame) -> dict[str, Record]:
    """Each step's record, by way of the most training images that were evaluated as published."""
    runs = dict(zip(results["variant"], results["run"], strict=True))
    alone = {name: run.record for name, run in runs.items() if not name.endswith(_PUBLISHED)}
    for last in reversed(alone):
        if run := runs.get(last + _PUBLISHED):
            so_far = list(alone.items())[: list(alone).index(last) + 1]
            return dict(so_far) | {
                _SWAPPED: published_record(run, "with_own_prompt"),
                _NEIGHBOURS: published_record(run),
            }
    return alone


def _steps(results: pd.DataFrame) -> pd.DataFrame:
    """For one backbone: the accuracy after each step, and the step's `difference`."""
    rows, before = [], None
    for step, record in _records(results).items():
        row = {"step": step, "value": record["faa"], "depends_on_batch": step == _NEIGHBOURS}
        if before:
            row |= compare(record, before)[["difference", "low", "high"]].to_dict()
        rows.append(row)
        before = record
    if pd.notna(paper := results["paper"].iloc[0]):
        last = figures.estimates(results.iloc[:1].assign(run=[before])).iloc[0]
        rest = {"difference": last["value"], "low": last["high"], "high": last["low"]}
        rest = {name: paper - value for name, value in rest.items()}
        rows.append({"step": _UNEXPLAINED, "paper": paper, "depends_on_batch": False} | rest)
    columns = ["step", "value", "difference", "low", "high", "paper", "depends_on_batch"]
    return pd.DataFrame(rows, columns=columns).assign(place=title(results["backbone"].iloc[0]))


def _draw_steps(steps: pd.DataFrame, order: list[str], ax: Axes) -> None:
    """A bar from the accuracy before each step to that after it, with the step's interval."""
    starts = steps["value"].shift()
    ends = steps.assign(low=starts + steps["low"], high=starts + steps["high"])
    figures.dots(ends, ax, y="step", order=order)
    for row, start in zip(steps[1:].itertuples(), starts[1:], strict=True):
        place = order.index(row.step)
        measured = row.step != _UNEXPLAINED
        looks = {"color": "0.85"} if measured else {"fill": False, "ec": "0.6", "ls": ":"}
        ax.barh(place, row.difference, left=start, height=0.3, **looks)
        gain = f"{row.difference:+.1f}".replace("-", "−")
        ax.text(start + row.difference / 2, place - 0.24, gain, ha="center", size=7)
    ax.use_sticky_edges = False
    paper = "".join(f" (paper: {value:.1f})" for value in steps["paper"].dropna())
    ax.set(title=steps["place"].iloc[0] + paper, xlabel="Final accuracy (%)")


def _judge_steps(steps: pd.DataFrame, results: pd.DataFrame) -> Findings | None:
    questions = {
        _WHOLE: "Do all training images help?",
        _SWAPPED: "Does the prompt swap help an image that keeps its own prompt?",
        _NEIGHBOURS: "Do the prompts of its batch's other images help?",
        _UNEXPLAINED: "Is the paper's accuracy higher still?",
    }
    gains = steps.dropna(subset="difference").drop(columns="paper")
    gains = gains.set_index(gains["step"].map(questions))
    return judge_gains(gains, results, ON_BATCH if steps["depends_on_batch"].any() else "")
