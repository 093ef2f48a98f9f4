"""Beyond the papers: other modules, other scenarios, and HiDe+."""

from itertools import pairwise

import pandas as pd
import seaborn as sns

from hidekit import figures, probes
from hidekit.methods.presets import Values
from hidekit.runs.comparing import compare
from hidekit.runs.records import title
from hidekit.study.findings import judge
from hidekit.study.grid import Grid, Shown, figure
from hidekit.study.tables import tabulate


@figure("modules", probes.module_cost)
def modules(study: Grid) -> Shown:
    MODULES = ["prefix", "input", "lora", "adapter", "film"]

    results = study.runs({m: {"module": m} for m in MODULES}, seed=study.seeds, **study.short)
    costs = results["run"].apply(probes.module_cost)
    frame = results.join(costs).melt(["variant", "faa"], costs.columns, "cost")
    looks = {"hue": "variant", "style": "variant", "facet_kws": {"sharex": False}}
    grid = sns.relplot(frame, x="value", y="faa", col="cost", **looks)
    grid.set_titles("").set_ylabels("Final accuracy (%)")
    grid.axes[0, 0].set_xlabel("Parameters for each task")
    grid.axes[0, 1].set_xlabel("A training step (ms)")
    claims = {f"Does {m} beat {MODULES[0]}?": (m, MODULES[0]) for m in MODULES[1:]}
    return study.keep("modules", figures.finish(grid, frame, results), judge(results, claims))


def _scenarios(study: Grid) -> dict[str, Values]:
    """The user's own data has the scenarios that its layout allows."""
    if study.config.scenario == "domain":
        return {"Domain-incremental": {}}
    streams: dict[str, Values] = {"Class-incremental": {}, "Task-incremental": {"scenario": "task"}}
    data = "rotated-digits" if study.scale == "demo" else "cifar100-superclasses"
    return streams | ({} if "data" in study._given else {"Domain-incremental": {"data": data}})


@figure("scenarios", partial=True)
def scenarios(study: Grid) -> Shown:
    results = study.runs(["linear", "lda", "hide"], stream=_scenarios(study))
    claims = {"Does HiDe-Prompt beat the discriminant?": (title("hide"), title("lda"))}
    return Shown(tabulate(results, within="stream"), judge(results, claims))


@figure("scenario-errors", probes.decomposition)
def scenario_errors(study: Grid) -> Shown:
    results = study.runs(_scenarios(study))
    parts = pd.DataFrame([probes.decomposition(run) for run in results["run"]], results["variant"])
    return Shown(figures.decomposition_plot(parts, results))


@figure("hide-plus", partial=True)
def hide_plus(study: Grid) -> Shown:
    """HiDe+ and its rivals on a suite of streams, with no setting chosen by stream."""
    rivals = ["linear", "ncm", "lda", "ranpac-frozen", "ranpac", "inflora", "ease", "hide"]
    methods: dict[str, Values] = {title(name): {"method": name} for name in rivals}
    methods["HiDe+, first module"] = {"method": "hide+", "routing": "first"}
    methods["HiDe+"] = {"method": "hide+"}
    streams: dict[str, Values] = {title(study.config.data): {}}
    if study.scale != "demo":
        streams["CIFAR-100 in 50 tasks"] = {"tasks": 50, "interim_share": 0.1}
        streams["Fashion-MNIST"] = {"data": "fashion-mnist", "tasks": 5, "test_per_class": 60}
        streams["PACS"] = {"data": "pacs"}
    first, *_ = streams = study.streams(streams)
    for turn in (1, 2) if study.scale == "laptop" else ():  # The first stream has three seeds.
        streams[f"{first}#{turn}"] = streams[first] | {"seed": study.config.seed + turn}
    results = study.runs(methods, stream=streams, seed=study.seeds)
    results["stream"] = results["stream"].str.partition("#")[0]
    *others, last = results["variant"].unique()
    claims = {f"Does {last} beat {other}?": (last, other) for other in others}
    return Shown(tabulate(results, within="stream"), judge(results, claims))


@figure("ingredients")
def ingredients(study: Grid) -> Shown:
    STEPS = {
        "A router, then a head": {"routing": "corrected"},
        "No router, and only the first module": {"routing": "first", "class_covariance": 0},
        "Each class's covariance": {"routing": "first"},
        "The latest module too": {},
    }

    results = study.runs(STEPS, method="hide+", seed=study.seeds)
    runs = dict(list(results.groupby("variant")))
    gains = pd.DataFrame({b: compare(runs[b], runs[a]) for a, b in pairwise(STEPS)}).T
    gains = gains[["difference", "low", "high"]].astype(float).rename_axis("step").reset_index()
    grid = sns.catplot(gains, x="difference", y="step", kind="point", linestyle="none")
    grid.ax.hlines(gains.index, gains["low"], gains["high"])
    grid.refline(x=0, lw=0.6).set(ylim=(len(gains) - 0.5, -0.5))
    grid.set_axis_labels("Gain over the step before (points, 95% interval)", "")
    claims = {f"Does this help: {b.lower()}?": (b, a) for a, b in pairwise(STEPS)}
    plot = figures.finish(grid, gains, results, height=1.7)
    return study.keep("ingredients", plot, judge(results, claims))
