"""The tries by which the default rates were chosen."""

from itertools import chain
from typing import Any

import pandas as pd

from hidekit.methods import METHODS as REGISTRY
from hidekit.methods.presets import Values
from hidekit.runs.config import configure, untuned_rates
from hidekit.runs.records import title
from hidekit.runs.tuning import combinations
from hidekit.study.definitions import TWO_MODULES, Drawn, Figure, figure
from hidekit.study.grid import Grid, variants_of
from hidekit.study.scope import Scope
from hidekit.study.tables import tabulate


@figure("whole-rates", scales=["overnight"], optional_at=["overnight"])
def whole_rates(study: Scope) -> Figure:
    """Five times the steps, at the rate that `tuning` chose and at a fifth of it."""
    held_out, variants = {"split": "validation", "test_per_class": 40}, dict[Any, Values]()
    validated = TWO_MODULES | variants_of(["hide"])
    others = variants_of(["coda", "ranpac", "inflora"])
    for images, split, methods in [
        ("Test", {}, others | validated),
        ("Validation", held_out, validated),
    ]:
        for name, settings in methods.items():
            usual = configure(study.scale, backbone=study.config.backbone, **settings).lr
            for lr in (usual, round(usual / 5, 9)):
                variants[images, f"{name}, lr={lr:g}"] = settings | {"lr": lr} | split

    def draw(results: pd.DataFrame) -> Drawn:
        results[["images", "variant"]] = results["variant"].tolist()
        return tabulate(results, within="images"), None

    return Figure(Grid(variants, train_per_class=[None]), draw)


def searches(method: str | type, backbone: str) -> list[Values]:
    """Where the study's tuning starts: for each rate that a method has, arguments of `tune`."""
    lr, head_lr = untuned_rates(method, backbone)

    def times(rate: float, *factors: float) -> list[float]:
        return [float(f"{factor * rate:.1g}") for factor in factors]

    if "lr" not in configure(method=method).of_method:
        return [{"head_lr": times(head_lr, 1 / 3, 1, 3, 10)}]
    return [
        {"lr": times(lr, 1 / 3, 1, 3), "head_lr": [head_lr]},
        {"lr": [lr], "head_lr": times(head_lr, 1, 3)},
    ]


@figure("tuning", scales=["laptop"])
def tuning(study: Scope) -> Figure:
    """The first four tries of `Study.tune` for each method and backbone, on 20 classes."""
    borrow = ("naive", "sprompt")  # They take the rates of HiDe-Prompt and S-Prompt++.
    trained = [n for n, method in REGISTRY.items() if method.trains and n not in borrow]
    fig2 = ["linear", "l2p", "dualprompt", "sprompt++", "coda"]
    only = {
        "facebook/dinov2-base": fig2,
        "dino-1k": [*fig2, "hide", "hide+"],
        "augreg-21k": ["linear", "ranpac", "hide", "hide+"],
    }
    tries = {}
    for backbone in study.backbones(also=[*only, "sup-21k"]):
        for name in only.get(backbone, trained):
            for rates in chain(*map(combinations, searches(name, backbone))):
                label = ", ".join(f"{key}={rate:g}" for key, rate in rates.items())
                settings = {"method": name, "backbone": backbone} | rates
                tries[f"{title(name)} on {title(backbone)}", label] = settings
    streams = study.streams({"": {"tasks": 4, "classes_per_task": 5, "test_per_class": 40}})

    def draw(results: pd.DataFrame) -> Drawn:
        results[["method", "variant"]] = results["variant"].tolist()
        return tabulate(results, ["faa"], within="method"), None

    return Figure(Grid(tries, split="validation", stream=streams), draw)
