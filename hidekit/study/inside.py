"""What prompts do to features and to attention, and what a batch does to a prediction."""

import pandas as pd
import seaborn as sns

from hidekit import figures, probes
from hidekit.study.findings import judge_gains, judge_tasks
from hidekit.study.grid import Grid, Shown, figure


@figure("tsne", probes.embeddings, probes.separation_by_task)
def tsne(study: Grid) -> Shown:
    CLASSES = None  # Those of task 1. Or any of run.classes, such as ["apple", "pear", "orange"].
    EMBEDDING, SEED = "tsne", 0  # Or "umap".

    run = study.run(method="hide")
    points = probes.embeddings(run, classes=CLASSES, method=EMBEDDING, seed=SEED)
    looks = {"hue": "class", "style": "class", "s": 12, "linewidth": 0}
    own_axes = {"sharex": False, "sharey": False}
    grid = sns.relplot(points, x="x", y="y", col="features", facet_kws=own_axes, **looks)
    grid.set_titles("{col_name}").set(xticks=[], yticks=[], xlabel="", ylabel="")
    tasks = probes.separation_by_task(run)
    gains = {"Do prompts separate a task's classes?": tasks["own"] - tasks["uninstructed"]}
    plot = figures.finish(grid, points, run, height=2.8)
    return study.keep(EMBEDDING, plot, judge_tasks(gains, run))


@figure("umap", (probes.embeddings, {"method": "umap"}))
def umap(study: Grid) -> Shown:
    run = study.run(method="hide")
    return study.keep("umap", figures.embedding_plot(probes.embeddings(run, method="umap"), run))


@figure("cka", probes.cka_by_task, probes.cka_by_block)
def cka(study: Grid) -> Shown:
    METHOD = "hide"  # Any method that changes the features.

    run = study.run(method=METHOD)
    blocks, output = probes.cka_by_block(run), probes.cka_by_task(run)
    grid = sns.relplot(blocks, x="block", y="cka", kind="line", errorbar=("pi", 100), marker="o")
    grid.set(xlabel="Block", ylabel="CKA of the class token", ylim=(0, 1.02))
    findings = judge_tasks({"Is the final feature's CKA below 1?": 1 - output["cka"]}, run)
    return study.keep("cka", figures.finish(grid, blocks, run, height=2.2), findings)


@figure("attention", probes.prompt_attention)
def attention(study: Grid) -> Shown:
    run = study.run(method="hide")
    masses = probes.prompt_attention(run)
    excess = (masses["mass"] - masses["uniform"]).groupby(masses["task"]).mean()
    findings = judge_tasks({"Does the prefix draw more than an even share?": excess}, run)
    return study.keep("attention", figures.attention_plot(masses, run), findings)


@figure("selection", probes.prompt_selection)
def selection(study: Grid) -> Shown:
    METHODS = ["l2p", "dualprompt"]

    results = study.runs(METHODS)
    shares = {row.variant: probes.prompt_selection(row.run) for row in results.itertuples()}
    return study.keep("selection", figures.selection_plot(shares, results))


@figure("old-prompts", probes.component_attention)
def old_prompts(study: Grid) -> Shown:
    BLOCKS = [1, 2, 3, 4, 5]
    STREAMS: dict = {"Like tasks": {}}
    if study.scale == "paper":
        STREAMS["Unlike tasks"] = {"data": "five-datasets"}
    elif study.scale != "demo":
        unlike = "digits+fashion-mnist+cifar100"
        STREAMS["Unlike tasks"] = {"data": unlike, "classes_per_task": 10, "flip": False}

    results = study.runs(["coda"], stream=study.streams(STREAMS))
    each = {row.stream: probes.old_prompt_attention(row.run) for row in results.itertuples()}
    shares = pd.concat(each, names=["stream"]).reset_index(0).reset_index(drop=True)
    shares = shares[shares["block"].isin(BLOCKS)]
    lines = shares.assign(block="block " + shares["block"].astype(str))
    looks = {"hue": "block", "style": "block", "markers": True, "facet_kws": {"sharex": False}}
    grid = sns.relplot(lines, x="task", y="share", col="stream", kind="line", **looks)
    grid.map(sns.lineplot, "task", "even", color="0.3", ls=":", label="even", errorbar=None)
    grid.set_titles("{col_name}").set_axis_labels("Task", "Share on earlier components")
    later = shares.query("task > 1").eval("excess = share - even")
    excess = {
        f"{name}: do old prompts draw more than an even share?": own.groupby("task")[
            "excess"
        ].mean()
        for name, own in later.groupby("stream")
    }
    plot = figures.finish(grid, shares, results)
    return study.keep("old-prompts", plot, judge_tasks(excess, results))


@figure("batch-dependence", probes.audit_sample)
def batch_dependence(study: Grid) -> Shown:
    METHODS = ["l2p", "dualprompt", "sprompt++", "coda", "hide"]

    results = study.runs(METHODS)
    audits = pd.concat({row.variant: probes.audit_sample(row.run) for row in results.itertuples()})
    audits = audits.query("order != 'alone'").droplevel(1).rename_axis("Labels changed (%)")
    audits["batch"] = audits["order"] + ", " + audits["batch_size"].astype(str)
    changed = audits.pivot(columns="batch", values="changed").reset_index()
    table = figures.Table(changed, lower_is_better=changed.columns, runs=results)
    return study.keep("batch-dependence", table)


@figure("leakage", probes.leakage)
def leakage(study: Grid) -> Shown:
    BATCH_SIZE = 24  # That of the released code.

    run = study.run(method="hide", **study.short)
    audit = probes.leakage(run, batch_size=BATCH_SIZE)
    single = audit.query("voting != mix_up and order != 'alone'")
    fault = single["voting"].map({True: "voting", False: "the mix-up"})
    gains = single.set_index("Does " + fault + " help in " + single["order"] + " batches?")
    return study.keep("leakage", figures.leakage_plot(audit, run), judge_gains(gains, run))
