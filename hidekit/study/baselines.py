"""The experiments that compare methods: which runs each needs, and how it is drawn."""

from statistics import fmean

import pandas as pd

from hidekit.config import configure
from hidekit.figures import audit, pools
from hidekit.figures.accuracy import all_records
from hidekit.figures.canvas import Plot
from hidekit.figures.methods import methods_plot, study_plot
from hidekit.figures.names import MODULES, title
from hidekit.probes.pools import old_prompt_attention
from hidekit.study import comparisons, tables
from hidekit.study.experiment import Experiment, Found
from hidekit.study.findings import probed
from hidekit.study.grid import Cell, Changes, Grid, Variant, methods

BOTH = ("cifar100", "imagenet-r")
_BASELINES = ("l2p", "dualprompt", "sprompt++", "coda")
_MAIN = methods(*_BASELINES, "hide")
_EVERY = methods(
    *("finetune", "l2p", "dualprompt", "sprompt", "sprompt++", "coda", "apg", "hide"),
    "hide+",
    *("ncm", "lda", "ranpac-frozen", "ranpac", "slca", "joint"),
)
_TUNING_STREAM = {"split": "validation", "tasks": 4, "classes_per_task": 5}
_RATES_TRIED = {
    "l2p": (0.01, 0.03, 0.1),
    "dualprompt": (0.01, 0.03, 0.1),
    "sprompt++": (0.03, 0.1, 0.3),
    "coda": (0.001, 0.003, 0.01),
    "slca": (1e-6, 3e-6, 1e-5),
    "finetune": (1e-6, 3e-6, 1e-5),
    "joint": (3e-6, 1e-5, 3e-5),
    "ranpac": (0.001, 0.003, 0.01),
    "apg": (0.0003, 0.001, 0.003),
    "hide": (0.03, 0.1, 0.3),
    "input": (0.03, 0.1, 0.3),
    "lora": (0.001, 0.003, 0.01),
    "adapter": (0.001, 0.003, 0.01),
    "film": (0.003, 0.01, 0.03),
}


def _every_method(grid: Grid) -> dict[Cell, Variant]:
    return grid.cells(_EVERY, backbones=["sup-21k"])


def _fig2(grid: Grid) -> dict[Cell, Variant]:
    cells = grid.cells(methods(*_BASELINES), BOTH) | grid.cells(methods("sprompt"))
    return cells | grid.cells(methods("sprompt++"), probes=("cka_by_task",))


def _draw_fig2(found: Found) -> Plot:
    first = next(iter(found)).data
    rows = []
    for cell, records in found.items():
        data, backbone, method = cell.titled()
        panels = {}
        if cell.row != "sprompt":
            panels["a" if cell.data == first else "b"] = f"FAA, {data} (%)", "faa"
        if cell.data == first and cell.row == "sprompt++":
            panels |= {"c": ("CKA", "cka"), "d": ("Task identity (%)", "task_accuracy")}
        if cell.data == first and cell.row in ("sprompt", "sprompt++"):
            panels["e"] = "FAA (%)", "faa"
        for letter, (measure, metric) in panels.items():
            values = [
                fmean(r["probes"]["cka_by_task"]["cka"]) if metric == "cka" else r[metric]
                for r in records
            ]
            rows += [(letter, measure, backbone, method, v) for v in values or [float("nan")]]
    frame = pd.DataFrame(rows, columns=["panel", "measure", "backbone", "method", "value"])
    return study_plot(frame, all_records(found))


def _table5(grid: Grid) -> dict[Cell, Variant]:
    """Each method on the checkpoint of its own paper."""
    cells = grid.cells(methods("l2p", "dualprompt"), BOTH, ["sup-21k"])
    return cells | grid.cells(methods("coda"), BOTH, ["sup-21k-1k"])


def _table6(grid: Grid) -> dict[Cell, Variant]:
    """A smaller scale applies the paper's ratios to its own rate."""
    lr, head_lr = (getattr(configure(grid.base.scale, method="coda"), k) for k in ("lr", "head_lr"))
    constant = {"method": "coda", "schedule": "constant"}
    higher = {"lr": round(5 * lr, 9)} | ({"head_lr": 5 * head_lr} if grid.paper else {})
    rows = {f"LR={5 * lr:g} constant": constant | higher, f"LR={lr:g} constant": constant}
    cells = grid.cells(rows, BOTH)
    if grid.base.scale == "laptop":
        cells = {cell: variant._replace(needed=False) for cell, variant in cells.items()}
    return cells | grid.cells({f"LR={lr:g} cosine": {"method": "coda"}}, BOTH)


def _tuning(grid: Grid) -> dict[tuple[str, float], Variant]:
    stream = {key: value for key, value in _TUNING_STREAM.items() if key not in grid.fixed}
    if "data" in grid.fixed:  # It may have fewer classes.
        stream = {"split": "validation"}
    return {
        (name, lr): Variant({"module" if name in MODULES else "method": name, "lr": lr, **stream})
        for name, rates in _RATES_TRIED.items()
        for lr in rates
    }


def _streams(grid: Grid) -> dict[str, Variant]:
    streams: dict[str, Changes] = {"Like tasks": {}}
    if grid.paper and "data" not in grid.fixed:
        streams = {"Unlike tasks": {"data": "five-datasets"}, **streams}
    elif grid.base.scale == "laptop" and "data" not in grid.fixed:
        three = {"tasks": 3, "classes_per_task": 10, "flip": False}
        unlike = {"data": "digits+fashion-mnist+cifar100"}
        streams = {"Unlike tasks": {**three, **unlike}, "Like tasks": three}
    probes = ("component_attention",)
    return {name: Variant({"method": "coda", **own}, probes) for name, own in streams.items()}


def _draw_streams(found: Found) -> Plot:
    frames = {
        name: old_prompt_attention(probed({name: records}, "component_attention"))
        for name, records in found.items()
    }
    return pools.old_prompt_plot(frames, all_records(found))


def _probing(probe: str, *names: str) -> dict[str, Variant]:
    return {name: Variant({"method": name}, (probe,)) for name in names}


def _draw_selection(found: Found) -> Plot:
    frames = {title(name): probed({name: r}, "prompt_selection") for name, r in found.items()}
    return pools.selection_plot(frames, all_records(found))


BASELINES = {
    "methods": Experiment(
        _every_method, lambda f: methods_plot(all_records(f)), comparisons.ranking, partial=True
    ),
    "every-method": Experiment(_every_method, tables.every_method, comparisons.ranking, True),
    "fig2": Experiment(_fig2, _draw_fig2, comparisons.fig2, partial=True),
    "table1": Experiment(lambda g: g.cells(_MAIN, BOTH), tables.table1, comparisons.lead, True),
    "table2": Experiment(
        lambda g: g.cells(_MAIN, ("five-datasets", "cub200"), ("sup-21k", "ibot-21k")),
        tables.table2,
        comparisons.lead,
        partial=True,
    ),
    "table5": Experiment(_table5, tables.table5, comparisons.table5, partial=True),
    "table6": Experiment(_table6, tables.table6, comparisons.table6, partial=True),
    "table8": Experiment(
        lambda g: g.cells(_MAIN, ["five-datasets"]), tables.table8, comparisons.lead, partial=True
    ),
    "tuning": Experiment(_tuning, tables.tuning, comparisons.tuning, True, scales=("laptop",)),
    "selection": Experiment(
        lambda _: _probing("prompt_selection", "l2p", "dualprompt"),
        _draw_selection,
        comparisons.selection,
    ),
    "old-prompts": Experiment(_streams, _draw_streams, comparisons.old_prompts),
    "batch-dependence": Experiment(
        lambda _: _probing("batch_dependence", *_MAIN),
        tables.batch_dependence,
        comparisons.batch_dependence,
    ),
    "leakage": Experiment(
        lambda _: _probing("leakage", "hide"),
        lambda f: audit.leakage_plot(probed(f, "leakage"), all_records(f)),
        comparisons.leakage,
    ),
}
