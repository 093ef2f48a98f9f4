"""HiDe with other modules and in other scenarios: which runs each needs, and how it is drawn."""

from functools import partial
from statistics import fmean

import pandas as pd

from hidekit.figures.accuracy import all_records
from hidekit.figures.canvas import Plot
from hidekit.figures.components import decomposition_plot
from hidekit.figures.names import MODULES
from hidekit.figures.sweeps import cost_plot
from hidekit.study.experiment import Experiment, Found
from hidekit.study.findings import decompositions, probed, standard_error, verdict
from hidekit.study.grid import Changes, Grid, Variant
from hidekit.study.tables import by_method


def _modules(grid: Grid) -> dict[str, Variant]:
    """Each at its best rate in the `tuning` table, which for the prefix is not the preset's."""
    changes = {name: {"module": module, **grid.short} for module, name in MODULES.items()}
    if grid.base.scale == "laptop":
        changes[MODULES["prefix"]] |= grid.unless_fixed({"lr": 0.1})
    seeds = 3 if grid.paper else 1
    return {name: Variant(own, ("module_cost",), seeds) for name, own in changes.items()}


def _draw_modules(found: Found) -> Plot:
    rows = [
        probed({name: [r]}, "module_cost").assign(
            module=name, faa=r["faa"], error=standard_error([r])
        )
        for name, records in found.items()
        for r in records
    ]
    return cost_plot(pd.concat(rows, ignore_index=True), all_records(found))


def _against_prefix(found: Found) -> str:
    prefix = found[MODULES["prefix"]]
    return "\n".join(
        f"- {name} beats the prefix: {verdict(records, prefix)}."
        for name, records in found.items()
        if records is not prefix
    )


def _streams(grid: Grid) -> dict[str, Changes]:
    """The user's own data has the scenarios that its layout allows."""
    if grid.base.scenario == "domain":
        return {"Domain-incremental": {}}
    streams: dict[str, Changes] = {
        "Class-incremental": {},
        "Task-incremental": {"scenario": "task"},
    }
    data = "rotated-digits" if grid.base.scale == "demo" else "cifar100-superclasses"
    return streams | ({} if "data" in grid.fixed else {"Domain-incremental": {"data": data}})


def _scenarios(grid: Grid) -> dict[tuple[str, str], Variant]:
    return {
        (name, method): Variant({**own, "method": method})
        for name, own in _streams(grid).items()
        for method in ("hide", "lda")
    }


def _against_frozen(found: Found) -> str:
    return "\n".join(
        f"- {name}: HiDe-Prompt reaches {fmean(r['faa'] for r in records):.1f}, and beats a "
        f"discriminant on frozen features: {verdict(records, found[name, 'lda'])}."
        for (name, method), records in found.items()
        if method == "hide"
    )


def _routing(found: Found) -> str:
    return "\n".join(
        f"- {name}: H_TII is {row['H_TII']:.2f} nats. Of all images, "
        f"{row['correct despite the wrong task']:.1f}% are right despite the wrong task, and "
        f"{row['wrong task']:.1f}% are wrong with it."
        for name, row in decompositions(found).iterrows()
    )


EXTENSIONS = {
    "modules": Experiment(_modules, _draw_modules, _against_prefix),
    "scenarios": Experiment(
        _scenarios, partial(by_method, "Scenario"), _against_frozen, partial=True
    ),
    "scenario-errors": Experiment(
        lambda grid: {
            name: Variant(own, ("decomposition",)) for name, own in _streams(grid).items()
        },
        lambda found: decomposition_plot(decompositions(found), all_records(found)),
        _routing,
    ),
}
