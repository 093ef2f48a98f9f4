"""HiDe-Prompt's parts, switched on and off."""

from itertools import product

import pandas as pd

from hidekit import figures, probes
from hidekit.methods.presets import Values
from hidekit.study.definitions import Declare, Drawn, Figure, figure
from hidekit.study.findings import judge, judge_tasks
from hidekit.study.grid import Grid
from hidekit.study.scope import Scope
from hidekit.study.tables import tabulate


@figure("accuracy")
def accuracy(study: Scope) -> Figure:
    grid = Grid(["hide"])

    def draw(results: pd.DataFrame) -> Drawn:
        (run,) = results["run"]
        when_new = pd.Series([row[-1] for row in run.accuracy[:-1]], dtype=float)
        drops = {"Do tasks lose accuracy as later ones arrive?": when_new - run.accuracy[-1][:-1]}
        return run.plot(), judge_tasks(drops, run)

    return Figure(grid, draw)


@figure("baselines")
def baselines(study: Scope) -> Figure:
    METHODS = ["hide", "linear", "ncm", "lda", "ranpac-frozen"]

    grid = Grid(METHODS, seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        first, *others = grid.variants
        claims = {f"Does {first} beat {other}?": (first, other) for other in others}
        return figures.comparison(results), judge(results, claims)

    return Figure(grid, draw)


@figure("readouts")
def readouts(study: Scope) -> Figure:
    VARIANTS = {
        "WTP+CR": {"router": "keys", "head": "trained"},
        "WTP+TII+CR": {"head": "trained"},
        "WTP+TAP+CR": {"router": "keys"},
        "HiDe-Prompt": {},
    }
    CLAIMS = {
        "Does TII alone help?": ("WTP+TII+CR", "WTP+CR"),
        "Does TAP alone help?": ("WTP+TAP+CR", "WTP+CR"),
        "Does TII help once TAP is there?": ("HiDe-Prompt", "WTP+TAP+CR"),
    }

    grid = Grid(VARIANTS)

    def draw(results: pd.DataFrame) -> Drawn:
        return figures.comparison(results), judge(results, CLAIMS)

    return Figure(grid, draw)


@figure("table3")
def table3(study: Scope) -> Figure:
    VARIANTS = {
        "Naive": {"method": "naive"},
        "WTP": {"cr_weight": 0, "router": "keys", "head": "trained"},
        "WTP+TII": {"cr_weight": 0, "head": "trained"},
        "WTP+TAP": {"cr_weight": 0, "router": "keys"},
        "WTP+TII+TAP": {"cr_weight": 0},
        "WTP+TII+TAP+CR": {},
    }
    CLAIMS = {
        "Does the prompt ensemble help?": ("WTP", "Naive"),
        "Does TII alone help?": ("WTP+TII", "WTP"),
        "Does TAP alone help?": ("WTP+TAP", "WTP"),
        "Does TII help once TAP is there?": ("WTP+TII+TAP", "WTP+TAP"),
        "Does CR help further?": ("WTP+TII+TAP+CR", "WTP+TII+TAP"),
    }
    BACKBONES = study.backbones("sup-21k", "dino-1k", also=["dino-1k"])
    SEEDS = study.seeds  # Or [0, 1, 2].

    grid = Grid(VARIANTS, backbone=BACKBONES, seed=SEEDS)

    def draw(results: pd.DataFrame) -> Drawn:
        return tabulate(results, paper="3"), judge(results, CLAIMS, paper="3")

    return Figure(grid, draw)


@figure("table3-gains")
def table3_gains(study: Scope) -> Figure:
    grid, draw_table = study.figure("table3")  # As its cell last declared it.

    def draw(results: pd.DataFrame) -> Drawn:
        _, findings = draw_table(results)
        plot = findings.plot("Gain in final accuracy") if findings else None
        return plot, None

    return Figure(grid, draw)


@figure("toggles")
def toggles(study: Scope) -> Figure:
    """All 16 settings of the four parts, which take four trainings."""
    when_off = {
        "Ensemble": ("ensemble", "none"),
        "CR": ("cr_weight", 0),
        "TII": ("router", "keys"),
        "TAP": ("head", "trained"),
    }
    variants = {}
    for switches in product([False, True], repeat=len(when_off)):
        on = [part for part, switch in zip(when_off, switches, strict=True) if switch]
        off = dict(setting for part, setting in when_off.items() if part not in on)
        variants[" + ".join(on) or "Naive"] = off
    backbones = study.backbones("sup-21k", "dino-1k")
    grid = Grid(variants, method="hide", backbone=backbones, seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        return figures.dot_plot(figures.estimates(results), results, col="backbone"), None

    return Figure(grid, draw)


@figure("table4")
def table4(study: Scope) -> Figure:
    weights = [0, 0.001, 0.01, 0.1]
    readouts = {"WTP": {"router": "keys", "head": "trained"}, "WTP+TII+TAP": {}}
    variants = {
        f"{name} λ={weight}": {**settings, "cr_weight": weight}
        for name, settings in readouts.items()
        for weight in weights
    }
    claims = {
        "Does WTP alone do better without CR?": ("WTP λ=0", "WTP λ=0.1"),
        "Does the full method do better with it?": ("WTP+TII+TAP λ=0.1", "WTP+TII+TAP λ=0"),
    }

    def draw(results: pd.DataFrame) -> Drawn:
        return tabulate(results, ["faa"], paper="4"), judge(results, claims, paper="4")

    return Figure(Grid(variants, backbone=study.backbones("dino-1k"), seed=study.seeds), draw)


@figure("table7")
def table7(study: Scope) -> Figure:
    KINDS = ["covariance", "variance", "centroids"]

    variants = {kind: {"statistics": kind} for kind in KINDS}
    grid = Grid(variants, backbone=study.backbones("sup-21k", "dino-1k"), seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        first, *others = KINDS
        claims = {f"Does the {first} beat the {kind}?": (first, kind) for kind in others}
        return tabulate(results, paper="7"), judge(results, claims, paper="7")

    return Figure(grid, draw)


def _register_whole(name: str, table: Declare, *backbones: str) -> None:
    """The same table on every data set and backbone that the paper has it for."""

    @figure(name, scales=["paper"])
    def declare(study: Scope) -> Figure:
        grid, draw = table(study)
        data = study.benchmarks("cifar100", "imagenet-r")
        axes: Values = grid.axes | {"data": data, "backbone": study.backbones(*backbones)}
        return Figure(Grid(grid.variants, **axes), draw)


_register_whole("table3-grid", table3)
_register_whole("table4-grid", table4, "ibot-1k", "dino-1k")
_register_whole("table7-grid", table7)


@figure("fig4")
def fig4(study: Scope) -> Figure:
    VARIANTS = {
        "Naive": {"method": "naive"},
        "WTP": {"cr_weight": 0, "router": "keys", "head": "trained"},
        "WTP+TII": {"cr_weight": 0, "head": "trained"},
    }
    CLAIMS = {
        "Does the ensemble learn new tasks better?": ("WTP", "Naive", "new_task_accuracy"),
        "Does TII identify more tasks than keys do?": ("WTP+TII", "WTP", "task_accuracy"),
    }
    MEASURES = {"new_task_accuracy": "New-task accuracy", "task_accuracy": "Task identity"}

    grid = Grid(VARIANTS, backbone=study.backbones("sup-21k", "dino-1k"), seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        panels = {label: figures.estimates(results, key) for key, label in MEASURES.items()}
        data = pd.concat(panels, names=["measure"]).reset_index("measure")
        with figures.new_plot(data, results, 1.9, len(panels), sharey=True) as (plot, axes):
            for ax, (label, frame) in zip(axes, panels.items(), strict=True):
                figures.dots(frame, ax, hue="backbone", order=list(VARIANTS))
                ax.set_xlabel(f"{label} (%, 95% interval)")
        return plot, judge(results, CLAIMS, claimed=True)

    return Figure(grid, draw)


@figure("task-confusion")
def task_confusion(study: Scope) -> Figure:
    ROUTERS = {"Keys": {"router": "keys"}, "TII": {"router": "tii"}}

    grid = Grid(ROUTERS, backbone=study.backbones("sup-21k", "dino-1k"))

    def draw(results: pd.DataFrame) -> Drawn:
        counts = {}
        for row in results.itertuples():
            right = probes.task_identity(row.run)["task_accuracy"].iloc[-1]
            name = f"{figures.title(row.backbone)}, {row.variant}:\n{right:.1f}% right"
            counts[name] = probes.task_confusion(row.run)
        data = pd.concat(counts, names=["router"]).stack().reset_index(name="images")
        rows = 2 if len(counts) == 4 else 1
        with figures.new_plot(data, results, 2.6 * rows, len(counts) // rows, rows) as (plot, axes):
            for ax, (name, table) in zip(axes, counts.items(), strict=True):
                figures.confusion_matrix(table, ax)
                ax.set_title(name)
        claims = {"Does TII identify more tasks than keys do?": ("TII", "Keys", "task_accuracy")}
        return plot, judge(results, claims, claimed=True)

    return Figure(grid, draw)


@figure("decomposition")
def decomposition(study: Scope) -> Figure:
    VARIANTS = {
        "WTP+CR": {"router": "keys", "head": "trained"},
        "WTP+TII+CR": {"head": "trained"},
        "WTP+TAP+CR": {"router": "keys"},
        "HiDe-Prompt": {},
    }

    backbones = study.backbones("sup-21k", "dino-1k")
    grid = Grid(VARIANTS, backbone=backbones, probes=[probes.decomposition])

    def draw(results: pd.DataFrame) -> Drawn:
        names = results["backbone"].map(figures.title) + ", " + results["variant"]
        parts = pd.DataFrame([probes.decomposition(run) for run in results["run"]], names)
        return figures.decomposition_plot(parts, results), None

    return Figure(grid, draw)
