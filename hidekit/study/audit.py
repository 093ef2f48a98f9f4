"""What a test batch does to a prediction."""

from functools import partial

import pandas as pd

from hidekit import figures, probes
from hidekit.study.definitions import Drawn, Figure, figure
from hidekit.study.findings import judge_gains
from hidekit.study.grid import Grid
from hidekit.study.scope import Scope


@figure("batch-dependence")
def batch_dependence(study: Scope) -> Figure:
    METHODS = ["l2p", "dualprompt", "sprompt++", "coda", "hide"]

    backbones = study.backbones("sup-21k", "dino-1k")
    grid = Grid(METHODS, backbone=backbones, probes=[probes.audit_sample])

    def draw(results: pd.DataFrame) -> Drawn:
        rows = []
        for row in results.itertuples():
            audit = probes.audit_sample(row.run).query("order != 'alone'")
            batches = audit["order"] + ", " + audit["batch_size"].astype(str)
            names = {"Backbone": figures.title(row.backbone), "Method": row.variant}
            rows.append(names | dict(zip(batches, audit["changed"], strict=True)))
        changed = pd.DataFrame(rows)
        note = "Per cent of labels that change in batches of each order and size."
        table = figures.Table(
            changed, labels=2, lower_is_better=changed.columns, runs=results, note=note
        )
        most = changed.iloc[:, 2:].max(axis=None)
        worst = {"difference": most, "low": most, "high": most}
        gains = pd.DataFrame(worst, ["Does any of hidekit's labels depend on the batch?"])
        return table, judge_gains(gains, results)

    return Figure(grid, draw)


@figure("leakage")
def leakage(study: Scope) -> Figure:
    BATCH_SIZE = 24  # That of the released code.
    STREAM = study.short if study.scale == "laptop" else {}

    audit = partial(probes.leakage, batch_size=BATCH_SIZE)
    backbones = study.backbones("sup-21k", "dino-1k")
    grid = Grid(["hide"], backbone=backbones, probes=[audit], **STREAM)

    def draw(results: pd.DataFrame) -> Drawn:
        audits = {figures.title(row.backbone): audit(row.run) for row in results.itertuples()}
        gains = pd.concat(audits, names=["place"]).reset_index("place")
        gains = gains.query("voting != mix_up and order != 'alone'")  # One fault at a time.
        fault = gains["voting"].map({True: "voting", False: "the prompt swap"})
        gains["variant"] = fault.str.removeprefix("the ").str.capitalize() + ", " + gains["order"]
        gains["question"] = "Does " + fault + " help in " + gains["order"] + " batches?"
        plot = figures.difference_plot(
            gains.assign(depends_on_batch=True),
            results,
            col="place",
            label="Gain (points, 95% interval, for these two runs)",
        )
        caveat = "These gains depend on the test batch."
        return plot, judge_gains(gains.set_index("question"), results, caveat)

    return Figure(grid, draw)
