"""HiDe-Prompt's parts, switched on and off."""

from typing import Any

import pandas as pd
import seaborn as sns

from hidekit import figures, probes
from hidekit.study.findings import judge, judge_tasks
from hidekit.study.grid import Grid, Shown, figure
from hidekit.study.tables import tabulate


def _whole(name: str, *backbones: str) -> Any:
    """The same table on every data set and backbone that the paper has it for."""
    return figure(
        name,
        partial=True,
        scales=["paper"],
        axes=lambda study: {
            "data": study.benchmarks("cifar100", "imagenet-r"),
            "backbone": study.backbones(*backbones),
        },
    )


@figure("accuracy")
def accuracy(study: Grid) -> Shown:
    run = study.run(method="hide")
    drops = [row[-1] - last for row, last in zip(run.accuracy[:-1], run.accuracy[-1], strict=False)]
    findings = judge_tasks({"Do tasks lose accuracy as later ones arrive?": drops}, run)
    return study.keep("accuracy", run.plot(), findings)


@figure("baselines")
def baselines(study: Grid) -> Shown:
    METHODS = ["hide", "linear", "ncm", "lda", "ranpac-frozen"]

    results = study.runs(METHODS, seed=study.seeds)
    first, *others = results["variant"].unique()
    claims = {f"Does {first} beat {other}?": (first, other) for other in others}
    return study.keep("baselines", figures.comparison(results), judge(results, claims))


@figure("readouts")
def readouts(study: Grid) -> Shown:
    VARIANTS = {
        "WTP+CR": {"router": "keys", "head": "trained"},
        "WTP+TII+CR": {"head": "trained"},
        "WTP+TAP+CR": {"router": "keys"},
        "HiDe-Prompt": {},
    }

    results = study.runs(VARIANTS)
    claims = {
        "Does TII alone help?": ("WTP+TII+CR", "WTP+CR"),
        "Does TAP alone help?": ("WTP+TAP+CR", "WTP+CR"),
        "Does TII help once TAP is there?": ("HiDe-Prompt", "WTP+TAP+CR"),
    }
    return study.keep("readouts", figures.comparison(results), judge(results, claims))


@figure("table3", partial=True)
def table3(study: Grid) -> Shown:
    VARIANTS = {
        "Naive": {"method": "naive"},
        "WTP": {"cr_weight": 0, "router": "keys", "head": "trained"},
        "WTP+TII": {"cr_weight": 0, "head": "trained"},
        "WTP+TAP": {"cr_weight": 0, "router": "keys"},
        "WTP+TII+TAP": {"cr_weight": 0},
        "WTP+TII+TAP+CR": {},
    }
    SEEDS = study.seeds  # Or [0, 1, 2].

    results = study.runs(VARIANTS, seed=SEEDS)
    claims = {
        "Does the prompt ensemble help?": ("WTP", "Naive"),
        "Does TII alone help?": ("WTP+TII", "WTP"),
        "Does TAP alone help?": ("WTP+TAP", "WTP"),
        "Does TII help once TAP is there?": ("WTP+TII+TAP", "WTP+TAP"),
        "Does CR help further?": ("WTP+TII+TAP+CR", "WTP+TII+TAP"),
    }
    return study.keep("table3", tabulate(results, paper="3"), judge(results, claims, paper="3"))


@figure("table4", partial=True)
def table4(study: Grid) -> Shown:
    WEIGHTS = [0, 0.001, 0.01, 0.1]
    READOUTS = {"WTP": {"router": "keys", "head": "trained"}, "WTP+TII+TAP": {}}

    variants = {f"{k} λ={w}": {**v, "cr_weight": w} for k, v in READOUTS.items() for w in WEIGHTS}
    results = study.runs(variants, seed=study.seeds)
    claims = {
        "Does WTP alone do better without CR?": ("WTP λ=0", "WTP λ=0.1"),
        "Does the full method do better with it?": ("WTP+TII+TAP λ=0.1", "WTP+TII+TAP λ=0"),
    }
    table = tabulate(results, ["faa"], paper="4")
    return study.keep("table4", table, judge(results, claims, paper="4"))


@figure("table7", partial=True)
def table7(study: Grid) -> Shown:
    KINDS = ["covariance", "variance", "centroids"]

    results = study.runs({kind: {"statistics": kind} for kind in KINDS}, seed=study.seeds)
    claims = {f"Does the {KINDS[0]} beat the {kind}?": (KINDS[0], kind) for kind in KINDS[1:]}
    return study.keep("table7", tabulate(results, paper="7"), judge(results, claims, paper="7"))


_whole("table3-grid")(table3)
_whole("table4-grid", "ibot-1k", "dino-1k")(table4)
_whole("table7-grid")(table7)


@figure("fig4")
def fig4(study: Grid) -> Shown:
    VARIANTS = {
        "Naive": {"method": "naive"},
        "WTP": {"cr_weight": 0, "router": "keys", "head": "trained"},
        "WTP+TII": {"cr_weight": 0, "head": "trained"},
    }
    MEASURES = {"new_task_accuracy": "New-task accuracy", "task_accuracy": "Task identity"}

    results = study.runs(VARIANTS, seed=study.seeds)
    frame = results.rename(columns=MEASURES).melt(["variant", "seed"], [*MEASURES.values()])
    grid = sns.catplot(frame, x="value", y="variant", hue="variant", col="variable", kind="bar")
    grid.set_titles("{col_name}").set_axis_labels("Per cent", "")
    claims = {
        "Does the ensemble learn new tasks better?": ("WTP", "Naive", "new_task_accuracy"),
        "Does TII identify more tasks than keys do?": ("WTP+TII", "WTP", "task_accuracy"),
    }
    plot = figures.finish(grid, frame, results, height=1.7)
    return study.keep("fig4", plot, judge(results, claims))


@figure("task-confusion")
def task_confusion(study: Grid) -> Shown:
    ROUTERS = {"Keys": {"router": "keys"}, "TII": {"router": "tii"}}

    results = study.runs(ROUTERS)
    counts = {row.variant: probes.task_confusion(row.run) for row in results.itertuples()}
    grid = sns.FacetGrid(results, col="variant", sharey=False).set_titles("{col_name}")
    for name, ax in grid.axes_dict.items():
        figures.confusion_matrix(counts[name], ax)
    frame = pd.concat(counts, names=["router"]).stack().reset_index(name="images")
    identity = {row.variant: probes.task_identity(row.run) for row in results.itertuples()}
    for name, ax in grid.axes_dict.items():
        ax.set_title(f"{name}: {identity[name]['task_accuracy'].iloc[-1]:.1f}% right")
    claims = {"Does TII identify more tasks than keys do?": ("TII", "Keys", "task_accuracy")}
    plot = figures.finish(grid, frame, results, height=2.7)
    return study.keep("task-confusion", plot, judge(results, claims))


@figure("decomposition", probes.decomposition)
def decomposition(study: Grid) -> Shown:
    VARIANTS = {
        "WTP+CR": {"router": "keys", "head": "trained"},
        "WTP+TII+CR": {"head": "trained"},
        "WTP+TAP+CR": {"router": "keys"},
        "HiDe-Prompt": {},
    }

    results = study.runs(VARIANTS)
    parts = pd.DataFrame([probes.decomposition(run) for run in results["run"]], results["variant"])
    return study.keep("decomposition", figures.decomposition_plot(parts, results))
