"""The experiments on HiDe-Prompt's own parts: which runs each needs, and how it is drawn."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hidekit.figures import accuracy, components, representations
from hidekit.figures.accuracy import all_records
from hidekit.study import findings, tables
from hidekit.study.baselines import BOTH
from hidekit.study.experiment import Experiment
from hidekit.study.findings import probed
from hidekit.study.grid import PAPER_BACKBONES, Changes, Grid, Variant

Variants = Mapping[str, Changes]

_WTP = {"router": "keys", "head": "trained"}
_PARTS: Variants = {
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
_ROUTERS: Variants = {"Keys": _PARTS["WTP"], "TII": _PARTS["WTP+TII"]}
_READOUTS: Variants = {
    "WTP+CR": _WTP,
    "WTP+TII+CR": {"head": "trained"},
    "WTP+TAP+CR": {"router": "keys"},
    "HiDe-Prompt": {},
}
_FULL: Variants = {"hide": {}}
_STATISTICS: Variants = {k: {"statistics": k} for k in ("covariance", "variance", "centroids")}


def _plain(
    variants: Variants, *probes: str, every_seed: bool = False
) -> Callable[[Grid], dict[str, Variant]]:
    """On the scale's own data and backbone."""

    def wanted(grid: Grid) -> dict[str, Variant]:
        seeds = 3 if every_seed and grid.base.scale != "demo" else 1
        return {name: Variant(changes, probes, seeds) for name, changes in variants.items()}

    return wanted


def _whole(number: str, variants: Variants, finding: Any, *backbones: str) -> Experiment:
    """A table on every data set and backbone that the paper has it for."""
    return Experiment(
        lambda grid: grid.cells(variants, BOTH, backbones or PAPER_BACKBONES),
        partial(tables.whole_ablation, number),
        partial(findings.in_each_place, finding),
        partial=True,
        scales=("paper",),
    )


def _only(groups: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: groups[name] for name in names}


def _embedding(method: str) -> Experiment:
    return Experiment(
        _plain(_FULL, method, "separation"),
        lambda g: representations.embedding_plot(probed(g, method), all_records(g)),
        findings.separation,
    )


ABLATIONS = {
    "accuracy": Experiment(
        _plain(_FULL), lambda g: accuracy.overview(g["hide"][0]), findings.accuracy
    ),
    "readouts": Experiment(_plain(_READOUTS), accuracy.comparison, findings.readouts),
    "baselines": Experiment(
        _plain({method: {"method": method} for method in ("hide", "ncm", "lda", "ranpac-frozen")}),
        accuracy.comparison,
        findings.baselines,
    ),
    "table3": Experiment(_plain(_PARTS, every_seed=True), tables.table3, findings.table3, True),
    "table4": Experiment(_plain(_WEIGHTS), tables.table4, findings.table4, partial=True),
    "table7": Experiment(_plain(_STATISTICS), tables.table7, findings.table7, partial=True),
    "table3-grid": _whole("3", _PARTS, findings.table3),
    "table4-grid": _whole("4", _WEIGHTS, findings.table4, "ibot-1k", "dino-1k"),
    "table7-grid": _whole("7", _STATISTICS, findings.table7),
    "fig4": Experiment(
        _plain({**_only(_PARTS, "Naive", "WTP"), **_ROUTERS}, every_seed=True),
        lambda g: components.components_plot(_only(g, "Naive", "WTP"), _only(g, *_ROUTERS)),
        findings.fig4,
    ),
    "tsne": _embedding("tsne"),
    "umap": _embedding("umap"),
    "cka": Experiment(
        _plain(_FULL, "cka_by_task", "cka_by_block"),
        lambda g: representations.cka_plot(
            probed(g, "cka_by_task"), probed(g, "cka_by_block"), all_records(g)
        ),
        findings.cka,
    ),
    "attention": Experiment(
        _plain(_FULL, "prompt_attention"),
        lambda g: representations.attention_plot(probed(g, "prompt_attention"), all_records(g)),
        findings.attention,
    ),
    "task-confusion": Experiment(_plain(_ROUTERS), components.confusion_plot, findings.routers),
    "decomposition": Experiment(
        _plain({name: own for name, own in _PARTS.items() if name != "Naive"}, "decomposition"),
        lambda g: components.decomposition_plot(findings.decompositions(g), all_records(g)),
        findings.decomposition,
    ),
}
