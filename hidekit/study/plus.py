"""HiDe+ against the best of the others, and what each of its ingredients adds."""

from functools import partial
from itertools import pairwise
from pathlib import PurePath

import numpy as np
import pandas as pd

from hidekit.figures.accuracy import all_records
from hidekit.figures.names import title
from hidekit.figures.sweeps import gains_plot
from hidekit.study.experiment import Experiment, Found
from hidekit.study.findings import verdict
from hidekit.study.grid import Changes, Grid, Variant
from hidekit.study.tables import by_method

_STEPS: dict[str, Changes] = {
    "LoRA, closed-form readouts": {"routing": "frozen", "blend": False},
    "Route under the latest LoRA": {"routing": "latest", "blend": False},
    "Correct for its drift": {"blend": False},
    "Blend in the router's logits": {},
}


def _seeds(grid: Grid) -> int:
    return 1 if grid.base.scale == "demo" else 3


def _rivals(grid: Grid) -> dict[tuple[str, str], Variant]:
    """HiDe+ was chosen on the first of these. The others check it."""
    places: list[Changes] = [{}]
    if grid.base.scale == "laptop" and not grid.fixed & {"data", "backbone"}:
        fashion = {"data": "fashion-mnist", "tasks": 5, "test_per_class": 60}
        places += [{"backbone": "sup-21k"}, fashion]
    variants = {}
    for place in places:
        where = (place.get(key, getattr(grid.base, key)) for key in ("data", "backbone"))
        name = ", ".join(title(PurePath(each).name) for each in where)
        for method in ("ranpac", "hide", "hide+"):
            seeds = 1 if place else _seeds(grid)
            variants[name, method] = Variant({**place, "method": method}, (), seeds)
    return variants


def _lead(found: Found) -> str:
    return "\n".join(
        f"- On {place}, HiDe+ beats {title(method)}: {verdict(found[place, 'hide+'], records)}."
        for (place, method), records in found.items()
        if method != "hide+"
    )


def _ingredients(grid: Grid) -> dict[str, Variant]:
    return {
        name: Variant({"method": "hide+", **changes}, ("correct",), _seeds(grid))
        for name, changes in _STEPS.items()
    }


def gains(found: Found) -> pd.DataFrame:
    """Each step's `accuracy`, its `gain` on the step before, and half of that gain's 95% interval.

    The interval pairs the two on each test image, after averaging over seeds.
    """
    right = {
        name: 100 * np.mean([record["probes"]["correct"]["correct"] for record in records], axis=0)
        for name, records in found.items()
    }
    rows = []
    for (_, before), (name, after) in pairwise(right.items()):
        change = after - before
        interval = 1.96 * change.std(ddof=1) / len(change) ** 0.5
        rows.append((name, before.mean(), after.mean(), change.mean(), interval))
    return pd.DataFrame(rows, columns=["step", "before", "accuracy", "gain", "interval"])


def _what_each_adds(found: Found) -> str:
    steps = gains(found)
    lines = [f"- {next(iter(found))}: {steps['before'][0]:.1f}% of test images are right."]
    for step in steps.itertuples():
        word = "**too close to tell**" if abs(step.gain) <= step.interval else "**measurable**"
        lines.append(f"- {step.step}: {step.gain:+.1f} ± {step.interval:.1f} points, {word}.")
    return "\n".join(lines)


PLUS = {
    "hide-plus": Experiment(_rivals, partial(by_method, "Stream"), _lead, partial=True),
    "ingredients": Experiment(
        _ingredients, lambda found: gains_plot(gains(found), all_records(found)), _what_each_adds
    ),
}
