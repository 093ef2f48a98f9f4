"""What prompts do to features and to attention."""

from functools import partial

import pandas as pd
import seaborn as sns

from hidekit import figures, probes
from hidekit.study.definitions import Drawn, Figure, figure
from hidekit.study.findings import judge_tasks
from hidekit.study.grid import Grid
from hidekit.study.scope import Scope


@figure("tsne")
def tsne(study: Scope) -> Figure:
    CLASSES = None  # Those of task 1. Or a list of names, such as study.recorded().classes[:3].
    EMBEDDING, SEED = "tsne", 0  # Or "umap".

    embed = partial(probes.embeddings, classes=CLASSES, method=EMBEDDING, seed=SEED)
    separate = partial(probes.separation_by_task)
    question, over = "Do prompts separate a task's classes?", "tasks"
    if CLASSES is not None:
        separate = partial(probes.separation_by_class, classes=CLASSES)
        question, over = f"Do prompts separate {', '.join(map(str, CLASSES))}?", "classes"
    grid = Grid(["hide"], backbone=study.backbones("sup-21k", "dino-1k"), probes=[embed, separate])

    def draw(results: pd.DataFrame) -> Drawn:
        panels, gains = [], {}
        for name, run in zip(results["backbone"].map(figures.title), results["run"], strict=True):
            points, scores = embed(run), separate(run)
            panels.append(points.assign(features=name + "\n" + points["features"]))
            gains[name, question] = scores["own"] - scores["uninstructed"]
        plot = figures.embedding_plot(pd.concat(panels, ignore_index=True), results)
        plot.set_figheight(2.8)
        return plot, judge_tasks(gains, results, claimed=True, over=over)

    return Figure(grid, draw)


@figure("umap")
def umap(study: Scope) -> Figure:
    embed = partial(probes.embeddings, method="umap")

    def draw(results: pd.DataFrame) -> Drawn:
        panels = []
        for name, run in zip(results["backbone"].map(figures.title), results["run"], strict=True):
            points = embed(run)
            panels.append(points.assign(features=name + "\n" + points["features"]))
        plot = figures.embedding_plot(pd.concat(panels, ignore_index=True), results)
        plot.set_figheight(2.8)
        return plot, None

    backbones = study.backbones("sup-21k", "dino-1k")
    return Figure(Grid(["hide"], backbone=backbones, probes=[embed]), draw)


@figure("cka")
def cka(study: Scope) -> Figure:
    METHOD = "hide"  # Any method that changes the features.

    backbones = study.backbones("sup-21k", "dino-1k")
    grid = Grid([METHOD], backbone=backbones, probes=[probes.cka_by_task, probes.cka_by_block])

    def draw(results: pd.DataFrame) -> Drawn:
        runs = dict(zip(results["backbone"].map(figures.title), results["run"], strict=True))
        blocks = {name: probes.cka_by_block(run) for name, run in runs.items()}
        data = pd.concat(blocks, names=["backbone"]).reset_index("backbone")
        with figures.new_plot(data, results, 2.3, len(runs), sharey=True) as (plot, axes):
            for ax, (name, frame) in zip(axes, blocks.items(), strict=True):
                figures.cka_lines(frame, ax)
                ax.set_title(name)
        question = "Do prompts change the final feature (1 − CKA)?"
        changes = {(name, question): 1 - probes.cka_by_task(runs[name])["cka"] for name in runs}
        return plot, judge_tasks(changes, results)

    return Figure(grid, draw)


@figure("attention")
def attention(study: Scope) -> Figure:
    backbones = study.backbones("sup-21k", "dino-1k")
    grid = Grid(["hide"], backbone=backbones, probes=[probes.prompt_attention])

    def draw(results: pd.DataFrame) -> Drawn:
        runs = dict(zip(results["backbone"].map(figures.title), results["run"], strict=True))
        masses = {name: probes.prompt_attention(run) for name, run in runs.items()}
        data = pd.concat(masses, names=["backbone"]).reset_index("backbone")
        question, excess = "Does the prompt draw more than an even share of attention?", {}
        with figures.new_plot(data, results, 2.1, len(runs)) as (plot, axes):
            for ax, (name, frame) in zip(axes, masses.items(), strict=True):
                table = 100 * frame.pivot_table("mass", "block", "head")
                looks = {"cmap": "cividis", "cbar": False, "annot_kws": {"size": 5.5}}
                sns.heatmap(table, annot=True, fmt=".0f", vmin=0, ax=ax, **looks)
                even = 100 * frame["uniform"].iloc[0]
                ax.set_title(f"{name}: attention on the prompt\n(%; an even share is {even:.1f})")
                ax.set(xlabel="Head", ylabel="Block")
                ax.tick_params(labelrotation=0)
                above = frame["mass"] - frame["uniform"]
                excess[name, question] = above.groupby(frame["task"]).mean()
        return plot, judge_tasks(excess, results)

    return Figure(grid, draw)


@figure("selection")
def selection(study: Scope) -> Figure:
    METHODS = ["l2p", "dualprompt"]
    BACKBONE = study.config.backbone  # Or "dino-1k".

    grid = Grid(METHODS, backbone=BACKBONE, probes=[probes.prompt_selection])

    def draw(results: pd.DataFrame) -> Drawn:
        shares = {row.variant: probes.prompt_selection(row.run) for row in results.itertuples()}
        return figures.selection_plot(shares, results), None

    return Figure(grid, draw)


@figure("old-prompts")
def old_prompts(study: Scope) -> Figure:
    BLOCKS = [1, 2, 3, 4, 5]
    STREAMS: dict = {"like tasks": {}}
    if study.scale == "paper":
        STREAMS["unlike tasks"] = {"data": "five-datasets"}
    elif study.scale != "demo":
        unlike = "digits+fashion-mnist+cifar100"
        STREAMS["unlike tasks"] = {"data": unlike, "classes_per_task": 10, "flip": False}

    grid = Grid(
        ["coda"],
        backbone=study.backbones("sup-21k", "dino-1k"),
        stream=study.streams(STREAMS),
        probes=[probes.component_attention],
    )

    def draw(results: pd.DataFrame) -> Drawn:
        question, panels, excess = "Do old prompts draw more than an even share?", {}, {}
        for row in results.itertuples():
            backbone, shares = figures.title(row.backbone), probes.old_prompt_attention(row.run)
            shares = panels[f"{backbone},\n{row.stream}"] = shares[shares["block"].isin(BLOCKS)]
            later = shares.query("task > 1")
            above = (later["share"] - later["even"]).groupby(later["task"]).mean()
            excess[f"{backbone}, {row.stream}", question] = above
        return figures.old_prompt_plot(panels, results), judge_tasks(excess, results)

    return Figure(grid, draw)
