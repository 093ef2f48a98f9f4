"""The study: which runs and probes each figure or table needs, and how it is drawn."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from hidekit import probes
from hidekit.figures import accuracy, components, representations
from hidekit.figures.accuracy import Groups, all_records
from hidekit.figures.canvas import Plot
from hidekit.figures.tables import Table
from hidekit.probes.embedding import separation_by_task
from hidekit.runs.run import Run
from hidekit.study import findings, tables
from hidekit.study.findings import probed

Variants = Mapping[str, Mapping[str, Any]]
"""Named changes to the scale's preset."""

PROBES: dict[str, Callable[[Run], pd.DataFrame]] = {
    "tsne": partial(probes.embeddings, method="tsne"),
    "umap": partial(probes.embeddings, method="umap"),
    "separation": separation_by_task,
    "cka_by_task": probes.cka_by_task,
    "cka_by_block": probes.cka_by_block,
    "prompt_attention": probes.prompt_attention,
    "decomposition": lambda run: probes.decomposition(run).to_frame().T,
}

_WTP = {"router": "keys", "head": "trained"}
ABLATIONS: Variants = {
    "Naive": {"method": "naive"},
    "WTP": {"cr_weight": 0, **_WTP},
    "WTP+TII": {"cr_weight": 0, "head": "trained"},
    "WTP+TAP": {"cr_weight": 0, "router": "keys"},
    "WTP+TII+TAP": {"cr_weight": 0},
    "WTP+TII+TAP+CR": {},
}
_WEIGHTS: Variants = {
    f"{name} λ={weight}": {"cr_weight": weight, **readout}
    for name, readout in (("WTP", _WTP), ("WTP+TII+TAP", {}))
    for weight in (0, 0.001, 0.01, 0.1)
}
_ROUTERS: Variants = {"Keys": ABLATIONS["WTP"], "TII": ABLATIONS["WTP+TII"]}
_READOUTS: Variants = {
    "WTP+CR": _WTP,
    "WTP+TII+CR": {"head": "trained"},
    "WTP+TAP+CR": {"router": "keys"},
    "HiDe-Prompt": {},
}
_FULL: Variants = {"hide": {}}


@dataclass(frozen=True)
class Experiment:
    variants: Variants
    draw: Callable[[Groups], Plot | Table]
    finding: Callable[[Groups], str]
    every_seed: bool = False
    probes: tuple[str, ...] = ()
    table: bool = False  # A table can be drawn with runs missing; a figure cannot.


def _only(groups: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: groups[name] for name in names}


def _embedding(method: str) -> Experiment:
    return Experiment(
        _FULL,
        lambda g: representations.embedding_plot(probed(g, method), all_records(g)),
        findings.separation,
        probes=(method, "separation"),
    )


EXPERIMENTS = {
    "accuracy": Experiment(_FULL, lambda g: accuracy.overview(g["hide"][0]), findings.accuracy),
    "readouts": Experiment(_READOUTS, accuracy.comparison, findings.readouts),
    "baselines": Experiment(
        {method: {"method": method} for method in ("hide", "ncm", "lda", "ranpac-frozen")},
        accuracy.comparison,
        findings.baselines,
    ),
    "table3": Experiment(ABLATIONS, tables.table3, findings.table3, every_seed=True, table=True),
    "table4": Experiment(_WEIGHTS, tables.table4, findings.table4, table=True),
    "table7": Experiment(
        {kind: {"statistics": kind} for kind in ("covariance", "variance", "centroids")},
        tables.table7,
        findings.table7,
        table=True,
    ),
    "fig4": Experiment(
        {**_only(ABLATIONS, "Naive", "WTP"), **_ROUTERS},
        lambda g: components.components_plot(_only(g, "Naive", "WTP"), _only(g, *_ROUTERS)),
        findings.fig4,
        every_seed=True,
    ),
    "tsne": _embedding("tsne"),
    "umap": _embedding("umap"),
    "cka": Experiment(
        _FULL,
        lambda g: representations.cka_plot(
            probed(g, "cka_by_task"), probed(g, "cka_by_block"), all_records(g)
        ),
        findings.cka,
        probes=("cka_by_task", "cka_by_block"),
    ),
    "attention": Experiment(
        _FULL,
        lambda g: representations.attention_plot(probed(g, "prompt_attention"), all_records(g)),
        findings.attention,
        probes=("prompt_attention",),
    ),
    "task-confusion": Experiment(_ROUTERS, components.confusion_plot, findings.routers),
    "decomposition": Experiment(
        {name: change for name, change in ABLATIONS.items() if name != "Naive"},
        lambda g: components.decomposition_plot(findings.decompositions(g), all_records(g)),
        findings.decomposition,
        probes=("decomposition",),
    ),
}
