"""Methods side by side: the HiDe-Prompt paper's empirical study and its main tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import seaborn as sns

from hidekit import figures, probes
from hidekit.methods import METHODS as REGISTRY
from hidekit.methods.presets import Values
from hidekit.runs.config import configure, untuned_rates
from hidekit.runs.records import title
from hidekit.study.findings import judge
from hidekit.study.grid import Grid, IfRecorded, Shown, figure
from hidekit.study.tables import tabulate


@figure("fig2", probes.cka_by_task, probed="S-Prompt++", partial=True)
def fig2(study: Grid) -> Shown:
    METHODS = ["linear", "l2p", "dualprompt", "sprompt", "sprompt++", "coda"]
    BACKBONES = study.backbones(also=["facebook/dinov2-base"])  # Or a list of your own.
    DATA = study.benchmarks("cifar100", "imagenet-r")

    results = study.runs(METHODS, data=DATA, backbone=BACKBONES, seed=study.seeds).dropna()
    probed = results[results["variant"] == "S-Prompt++"]
    results["cka"] = probed["run"].map(lambda run: 100 * probes.cka_by_task(run)["cka"].mean())
    measures = {"faa": "Final accuracy", "task_accuracy": "Task identity", "cka": "CKA"}
    keys = ["variant", "data", "backbone", "seed"]
    frame = results.rename(columns=measures).melt(keys, [*measures.values()]).dropna()
    place = frame["data"].map(figures.title) + ", " + frame["backbone"].map(figures.title)
    grid = sns.catplot(frame, x="value", y="variant", hue=place, col="variable", kind="bar")
    grid.set_titles("{col_name}").set_axis_labels("Per cent", "")
    claims = {"Does one head beat a head for each task?": ("S-Prompt++", "S-Prompt")}
    plot = figures.finish(grid, frame, results, height=1.6 + 0.5 * place.nunique())
    return study.keep("fig2", plot, judge(results, claims))


@figure("table1", partial=True)
def table1(study: Grid) -> Shown:
    METHODS = ["linear", "l2p", "dualprompt", "sprompt++", "coda", "hide"]  # Add your own class.
    BACKBONES = study.backbones()
    DATA = study.benchmarks("cifar100", "imagenet-r")

    results = study.runs(METHODS, data=DATA, backbone=BACKBONES, seed=study.seeds)
    *others, last = results["variant"].unique()
    claims = {f"Does {last} beat {other}?": (last, other) for other in others}
    return study.keep("table1", tabulate(results, paper="1"), judge(results, claims, paper="1"))


def _main(study: Grid, number: str, metrics: Sequence[str], **axes: Sequence[str]) -> Shown:
    methods = ["linear", "l2p", "dualprompt", "sprompt++", "coda", "hide"]
    results = study.runs(methods, seed=study.seeds, **axes)
    claims = {f"Does HiDe-Prompt beat {m}?": ("HiDe-Prompt", m) for m in map(title, methods[:-1])}
    return Shown(tabulate(results, metrics, paper=number), judge(results, claims, paper=number))


@figure("table2", partial=True)
def table2(study: Grid) -> Shown:
    data = study.benchmarks("five-datasets", "cub200")
    return _main(study, "2", ["faa"], data=data, backbone=study.backbones("sup-21k", "ibot-21k"))


@figure("table8", partial=True)
def table8(study: Grid) -> Shown:
    data = study.benchmarks("five-datasets")
    return _main(study, "8", ["faa", "ffm"], data=data, backbone=study.backbones())


@figure("table5", partial=True)
def table5(study: Grid) -> Shown:
    """Each method on the checkpoint of its own paper."""
    own = {"linear": "sup-21k", "l2p": "sup-21k", "dualprompt": "sup-21k", "coda": "sup-21k-1k"}
    variants = {title(m): {"method": m, "backbone": study.backbones(b)[0]} for m, b in own.items()}
    results = study.runs(
        variants, data=study.benchmarks("cifar100", "imagenet-r"), seed=study.seeds
    )
    return Shown(tabulate(results, ["faa", "ffm"], paper="5"))


@figure("table6", partial=True)
def table6(study: Grid) -> Shown:
    """A smaller scale applies the paper's ratios to its own rate."""
    usual, constant = configure(study.scale, method="coda"), {"schedule": "constant"}
    higher = {"lr": round(5 * usual.lr, 9)}
    higher |= {"head_lr": 5 * usual.head_lr} if study.scale == "paper" else {}
    if study.scale == "laptop":
        constant = {"schedule": IfRecorded("constant")}
    high, _, cosine = variants = {
        f"LR={5 * usual.lr:g} constant": constant | higher,
        f"LR={usual.lr:g} constant": constant,
        f"LR={usual.lr:g} cosine": {},
    }
    data = study.benchmarks("cifar100", "imagenet-r")
    results = study.runs(
        variants, method="coda", data=data, backbone=study.backbones(), seed=study.seeds
    )
    claims = {"Does CODA-Prompt need its low, falling rate?": (cosine, high)}
    return Shown(tabulate(results, ["faa"], paper="6"), judge(results, claims, paper="6"))


def _whole(study: Grid, variants: Any) -> pd.DataFrame:
    """With all training images. That takes a CPU days, so only `whole_grid` runs it."""
    return study.runs(variants, data=IfRecorded(study.config.data), train_per_class=[None])


@figure("whole-benchmark", partial=True, scales=["overnight"])
def whole_benchmark(study: Grid) -> Shown:
    """Table 1, with the methods that came after it."""
    names = ["linear", "ncm", "lda", "ranpac-frozen", "l2p", "dualprompt", "sprompt++", "coda"]
    names += ["ranpac", "inflora", "ease", "hide+"]
    methods: Values = {title(name): {"method": name} for name in names}
    methods["HiDe+, first module"] = {"method": "hide+", "routing": "first"}
    results = _whole(study, methods | {"HiDe-Prompt": {"method": "hide"}})
    claims = {f"Does HiDe-Prompt beat {name}?": ("HiDe-Prompt", name) for name in methods}
    return Shown(tabulate(results, paper="1"), judge(results, claims, paper="1"))


@figure("whole-rates", partial=True, scales=["overnight"])
def whole_rates(study: Grid) -> Shown:
    """Five times the steps, at the rate that `tuning` chose and at a fifth of it."""
    held_out, variants = {"split": "validation", "test_per_class": 40}, dict[Any, Values]()
    for images, settings, names in [
        ("Test", {}, ["coda", "ranpac", "inflora", "hide+", "hide"]),
        ("Validation", held_out, ["hide+", "hide"]),
    ]:
        for name in names:
            usual = configure(study.scale, method=name, backbone=study.config.backbone).lr
            for lr in (usual, round(usual / 5, 9)):
                variants[images, f"{title(name)}, lr={lr:g}"] = {
                    "method": name,
                    "lr": lr,
                } | settings
    results = _whole(study, variants)
    results[["images", "variant"]] = results["variant"].tolist()
    return Shown(tabulate(results, within="images"))


def _every(study: Grid) -> pd.DataFrame:
    return study.runs(list(REGISTRY), backbone=study.backbones("sup-21k"), seed=study.seeds)


@figure("every-method", partial=True)
def every_method(study: Grid) -> Shown:
    results = _every(study)
    control = title("linear")
    others = [name for name in results["variant"].unique() if name != control]
    claims = {f"Does {name} beat the control?": (name, control) for name in others}
    return Shown(tabulate(results), judge(results, claims))


@figure("methods", partial=True)
def methods(study: Grid) -> Shown:
    return Shown(figures.methods_plot(_every(study)))


@figure("tuning", partial=True, scales=["laptop"])
def tuning(study: Grid) -> Shown:
    """Four tries for each method and backbone, on validation images."""
    borrow = ("naive", "sprompt")  # They take the rates of HiDe-Prompt and S-Prompt++.
    trained = [n for n, method in REGISTRY.items() if method.trains and n not in borrow]
    only = {"facebook/dinov2-base": ["linear", "l2p", "dualprompt", "sprompt++", "coda"]}  # Fig. 2
    pairs = [(b, name) for b in study.backbones(also=[*only]) for name in only.get(b, trained)]
    tries = {}
    for backbone, name in pairs:
        usual, has_lr = untuned_rates(name, backbone), "lr" in REGISTRY[name].declared_settings()
        factors: list[tuple[float, float]] = [(1 / 3, 1), (1, 1), (3, 1), (1, 3)]
        for a, b in factors if has_lr else [(1, 1 / 3), (1, 1), (1, 3), (1, 10)]:
            lr, head_lr = float(f"{a * usual[0]:.1g}"), float(f"{b * usual[1]:.1g}")
            label = f"lr={lr:g}, " * has_lr + f"head_lr={head_lr:g}"
            settings = {"method": name, "backbone": backbone, "lr": lr, "head_lr": head_lr}
            tries[f"{title(name)} on {title(backbone)}", label] = settings
    # HiDe+'s tries are read out with a router, so its default readout has had none of its own.
    streams = study.streams({"": {"tasks": 4, "classes_per_task": 5, "test_per_class": 40}})
    results = study.runs(tries, split="validation", routing="corrected", stream=streams)
    results[["method", "variant"]] = results["variant"].tolist()
    return Shown(tabulate(results, ["faa"], within="method"))
