"""Methods side by side: the HiDe-Prompt paper's empirical study and its main tables."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hidekit import figures, probes
from hidekit.methods import METHODS as REGISTRY
from hidekit.runs.config import configure
from hidekit.runs.records import title
from hidekit.study.definitions import SMALL_SCALES, TWO_MODULES, Drawn, Figure, figure
from hidekit.study.findings import combine, judge, judge_tasks
from hidekit.study.grid import Grid, variants_of
from hidekit.study.scope import Scope
from hidekit.study.tables import paper_values, tabulate


@figure("fig2")
def fig2(study: Scope) -> Figure:
    METHODS = ["linear", "l2p", "dualprompt", "sprompt++", "coda"]
    BACKBONES = study.backbones(also=["facebook/dinov2-base", "sup-21k"])  # Or your own list.
    DATA = study.config.data  # Or "imagenet-r".

    grid = Grid(
        [*METHODS, "sprompt"],
        data=DATA,
        backbone=BACKBONES,
        seed=study.seeds,
        probes=[probes.cka_by_task],
        probed=["S-Prompt++"],
    )

    def draw(results: pd.DataFrame) -> Drawn:
        compared = results.query("variant != 'S-Prompt'")
        keyed = results.query("variant in ['DualPrompt', 'S-Prompt++']")  # These pick by keys.
        heads = results.query("variant in ['S-Prompt++', 'S-Prompt']")
        probed = results.query("variant == 'S-Prompt++'")
        cka = {
            backbone: pd.concat(map(probes.cka_by_task, runs)).groupby("task")["cka"].mean()
            for backbone, runs in probed.groupby("backbone", sort=False)["run"]
        }

        accuracy = figures.estimates(compared)
        published = compared.assign(paper=paper_values(compared, "1"))
        accuracy = accuracy.merge(published[["variant", "backbone", "paper"]].drop_duplicates())
        ranges = [("S-Prompt++", name, *cka[name].agg(["mean", "min", "max"])) for name in cka]
        similarity = pd.DataFrame(ranges, columns=["variant", "backbone", "value", "low", "high"])
        routing = figures.estimates(keyed, "task_accuracy")
        panels = {
            "Final accuracy (%, 95% interval)": accuracy,
            "CKA with frozen features (range over tasks)": similarity,
            "Task identity by keys (%, 95% interval)": routing,
            "One head (++) against many (%, 95% interval)": figures.estimates(heads),
        }
        panels = {label: frame for label, frame in panels.items() if len(frame)}
        data = pd.concat(panels, names=["panel"]).reset_index("panel")
        rows = [len(frame) for frame in panels.values()]
        height = 0.6 + 0.45 * len(panels) + 0.125 * sum(rows)
        with figures.new_plot(data, results, height, 1, len(rows), height_ratios=rows) as made:
            plot, axes = made
            for ax, (label, frame) in zip(axes, panels.items(), strict=True):
                number = "{:.2f}" if frame is similarity else "{:.1f}"
                figures.dots(frame, ax, hue="backbone", number=number)
                ax.set_xlabel(label)

        loss, alike, picks = {}, {}, {}
        for backbone in results.query("backbone != 'sup-21k'")["backbone"].unique():
            name, pair = figures.title(backbone), ("sup-21k", backbone)
            loss[f"Is Sup-21K more accurate than {name}?"] = pair
            question = f"Do keys find the task more often with Sup-21K than with {name}?"
            picks[question] = (*pair, "task_accuracy")
            if backbone in cka and "sup-21k" in cka:
                question = f"Is CKA higher with {name} than with Sup-21K?"
                alike[question] = cka[backbone] - cka["sup-21k"]
        prompts = {"Does S-Prompt++ beat the control?": ("S-Prompt++", "Linear (control)")}
        one_head = {"Does one head beat a head for each task?": ("S-Prompt++", "S-Prompt")}
        findings = combine(
            judge(compared, loss, between="backbone", paper="1"),
            judge(compared, prompts),
            judge_tasks(alike, results, claimed=True),
            judge(probed, picks, between="backbone", claimed=True),
            judge(heads, one_head, claimed=True),
        )
        return plot, findings

    return Figure(grid, draw)


@figure("table1")
def table1(study: Scope) -> Figure:
    METHODS = ["linear", "l2p", "dualprompt", "sprompt++", "coda", "hide"]  # Add your own class.
    BACKBONES = study.backbones(also=["sup-21k", "dino-1k"])
    DATA = study.benchmarks("cifar100", "imagenet-r")

    grid = Grid(METHODS, data=DATA, backbone=BACKBONES, seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        *others, last = grid.variants
        claims = {f"Does {last} beat {other}?": (last, other) for other in others}
        return tabulate(results, paper="1"), judge(results, claims, paper="1")

    return Figure(grid, draw)


def _main_table(study: Scope, number: str, metrics: Sequence[str], **axes: Any) -> Figure:
    rivals = ["linear", "l2p", "dualprompt", "sprompt++", "coda"]
    claims = {f"Does HiDe-Prompt beat {m}?": ("HiDe-Prompt", m) for m in map(title, rivals)}

    def draw(results: pd.DataFrame) -> Drawn:
        return tabulate(results, metrics, paper=number), judge(results, claims, paper=number)

    return Figure(Grid([*rivals, "hide"], seed=study.seeds, **axes), draw)


@figure("table2", optional_at=SMALL_SCALES)
def table2(study: Scope) -> Figure:
    data = study.benchmarks("five-datasets", "cub200")
    backbones = study.backbones("sup-21k", "ibot-21k", also=["sup-21k"])
    return _main_table(study, "2", ["faa"], data=data, backbone=backbones)


@figure("table8", optional_at=SMALL_SCALES)
def table8(study: Scope) -> Figure:
    data, backbones = study.benchmarks("five-datasets"), study.backbones(also=["sup-21k"])
    return _main_table(study, "8", ["faa", "ffm"], data=data, backbone=backbones)


@figure("table5")
def table5(study: Scope) -> Figure:
    """Each method on the checkpoint of its own paper."""
    checkpoints = dict.fromkeys(["linear", "l2p", "dualprompt"], "sup-21k") | {"coda": "sup-21k-1k"}
    variants = {
        title(method): {"method": method, "backbone": study.backbones(checkpoint)[0]}
        for method, checkpoint in checkpoints.items()
    }
    grid = Grid(variants, data=study.benchmarks("cifar100", "imagenet-r"), seed=study.seeds)
    return Figure(grid, lambda results: (tabulate(results, ["faa", "ffm"], paper="5"), None))


@figure("table6", optional_at=["laptop"])
def table6(study: Scope) -> Figure:
    """CODA-Prompt's rate. A smaller scale applies the paper's ratios to its own."""
    usual, constant = configure(study.scale, method="coda"), {"schedule": "constant"}
    higher = {"lr": round(5 * usual.lr, 9)}
    if study.scale == "paper":
        higher["head_lr"] = 5 * usual.head_lr
    high, cosine = f"LR={5 * usual.lr:g} constant", f"LR={usual.lr:g} cosine"
    variants = {high: constant | higher, f"LR={usual.lr:g} constant": constant, cosine: {}}
    data = study.benchmarks("cifar100", "imagenet-r")
    backbones = study.backbones(also=["sup-21k"])
    grid = Grid(variants, method="coda", data=data, backbone=backbones, seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        claims = {"Does CODA-Prompt need its low, falling rate?": (cosine, high)}
        return tabulate(results, ["faa"], paper="6"), judge(results, claims, paper="6")

    return Figure(grid, draw)


@figure("whole-benchmark", scales=["overnight"], optional_at=["overnight"])
def whole_benchmark(study: Scope) -> Figure:
    """Table 1 with all training images, and with the methods that came after it."""
    names = ["linear", "ncm", "lda", "ranpac-frozen", "l2p", "dualprompt", "sprompt++", "coda"]
    names += ["ranpac", "inflora", "ease", "hide+"]
    rivals = variants_of(names) | TWO_MODULES
    grid = Grid(rivals | {"HiDe-Prompt": {"method": "hide"}}, train_per_class=[None])

    def draw(results: pd.DataFrame) -> Drawn:
        claims = {f"Does HiDe-Prompt beat {name}?": ("HiDe-Prompt", name) for name in rivals}
        return tabulate(results, paper="1"), judge(results, claims, paper="1")

    return Figure(grid, draw)


def _every_method(study: Scope) -> Grid:
    backbones = study.backbones("sup-21k", "dino-1k", also=["sup-21k"])
    variants = variants_of(REGISTRY)
    if study.scale in ("laptop", "overnight"):
        variants |= TWO_MODULES
    return Grid(variants, backbone=backbones, seed=study.seeds)


@figure("every-method")
def every_method(study: Scope) -> Figure:
    def draw(results: pd.DataFrame) -> Drawn:
        control = title("linear")
        others = [name for name in results["variant"].unique() if name != control]
        claims = {f"Does {name} beat the control?": (name, control) for name in others}
        return tabulate(results), judge(results, claims)

    return Figure(_every_method(study), draw)


@figure("methods")
def methods(study: Scope) -> Figure:
    return Figure(_every_method(study), lambda results: (figures.methods_plot(results), None))
