"""The tries by which the default rates were chosen."""

from typing import Any

import pandas as pd

from hidekit.methods import METHODS as REGISTRY
from hidekit.methods.presets import Values
from hidekit.runs.config import configure, untuned_rates
from hidekit.runs.records import title
from hidekit.study.definitions import Drawn, Figure, figure
from hidekit.study.grid import Grid
from hidekit.study.scope import Scope
from hidekit.study.tables import tabulate


@figure("whole-rates", scales=["overnight"], optional_at=["overnight"])
def whole_rates(study: Scope) -> Figure:
    """Five times the steps, at the rate that `tuning` chose and at a fifth of it."""
    held_out, variants = {"split": "validation", "test_per_class": 40}, dict[Any, Values]()
    for images, settings, names in [
        ("Test", {}, ["coda", "ranpac", "inflora", "hide+", "hide"]),
        ("Validation", held_out, ["hide+", "hide"]),
    ]:
        for name in names:
            usual = configure(study.scale, method=name, backbone=study.config.backbone).lr
            for lr in (usual, round(usual / 5, 9)):
                label = f"{title(name)}, lr={lr:g}"
                variants[images, label] = {"method": name, "lr": lr} | settings

    def draw(results: pd.DataFrame) -> Drawn:
        results[["images", "variant"]] = results["variant"].tolist()
        return tabulate(results, within="images"), None

    return Figure(Grid(variants, train_per_class=[None]), draw)


@figure("tuning", scales=["laptop"])
def tuning(study: Scope) -> Figure:
    """Four tries for each method and backbone, on validation images."""
    borrow = ("naive", "sprompt")  # They take the rates of HiDe-Prompt and S-Prompt++.
    trained = [n for n, method in REGISTRY.items() if method.trains and n not in borrow]
    only = {"facebook/dinov2-base": ["linear", "l2p", "dualprompt", "sprompt++", "coda"]}  # Fig. 2
    backbones = study.backbones(also=[*only, "sup-21k"])
    pairs = [(b, name) for b in backbones for name in only.get(b, trained)]
    tries = {}
    for backbone, name in pairs:
        usual, has_lr = untuned_rates(name, backbone), "lr" in REGISTRY[name].declared_settings()
        factors: list[tuple[float, float]] = [(1 / 3, 1), (1, 1), (3, 1), (1, 3)]
        for a, b in factors if has_lr else [(1, 1 / 3), (1, 1), (1, 3), (1, 10)]:
            lr, head_lr = float(f"{a * usual[0]:.1g}"), float(f"{b * usual[1]:.1g}")
            label = f"lr={lr:g}, head_lr={head_lr:g}" if has_lr else f"head_lr={head_lr:g}"
            settings = {"method": name, "backbone": backbone, "lr": lr, "head_lr": head_lr}
            tries[f"{title(name)} on {title(backbone)}", label] = settings
    # HiDe+'s tries are read out with a router, so its default readout has had none of its own.
    streams = study.streams({"": {"tasks": 4, "classes_per_task": 5, "test_per_class": 40}})

    def draw(results: pd.DataFrame) -> Drawn:
        results[["method", "variant"]] = results["variant"].tolist()
        return tabulate(results, ["faa"], within="method"), None

    return Figure(Grid(tries, split="validation", routing="corrected", stream=streams), draw)
