"""Choosing a method's settings on validation images."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hidekit.core.errors import HidekitError, check_choice, listing
from hidekit.core.progress import Callback
from hidekit.core.settings import Data, declared
from hidekit.runs.scoring import METRICS
from hidekit.runs.sweep import sweep, values_of

Point = dict[str, Any]
"""One value for each setting."""

# With several values of one of these, the scores would not be of one method on one problem.
_FIXED = ("method", "protocol", "scenario", *declared(Data))


class Try(NamedTuple):
    settings: Point
    score: float  # Higher is better. NaN if the try failed.


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found."""

    best: Point  # The settings given to `tune`, each at its best value, except the seed.
    score: float  # The best try's, on validation images.
    tries: pd.DataFrame  # `sweep`'s table, with the number of each `try`.
    at_edge: bool  # Whether the search would have gone on with a larger budget.
    summary: str

    def __repr__(self) -> str:
        return self.summary


def tune(
    scale: str | None = None,
    *,
    budget: int = 10,
    metric: str = "faa",
    out: str | Path | None = None,
    on: str = "here",
    slurm: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Tuning:
    """Find the `settings` with the best `metric` on validation images, from `sweep`'s arguments.

    Every combination is tried. While the best value of a number is the smallest or the largest so
    far, one beyond it is tried too, up to `budget` tries in all. With several seeds, a try's score
    is their mean.
    """
    check_choice("metric", metric, METRICS)
    if not isinstance(budget, Integral) or budget < 1:
        raise HidekitError(f"budget is the most tries that tune may make, so not {budget!r}.")
    if settings.pop("split", "validation") != "validation":
        raise HidekitError("tune scores on validation images only; leave split out.")
    values = {name: list(dict.fromkeys(values_of(name, v))) for name, v in settings.items()}
    seeds = values.pop("seed", [0])
    varied = [name for name in values if len(values[name]) > 1]
    if fixed := [name for name in varied if name in _FIXED]:
        raise HidekitError(f"tune takes one value of {listing(fixed)}; call it once for each.")

    def validate(grid: Mapping[str, Any]) -> pd.DataFrame:
        grid = {"split": "validation", **grid, "seed": seeds}
        return sweep(scale, out=out, on=on, slurm=slurm, callback=callback, **grid)

    # The combinations go as one sweep, so that several workers can share them.
    table, points = validate(values), combinations(values)
    tables = [table.iloc[row : row + len(seeds)] for row in range(0, len(table), len(seeds))]
    sign = -1 if metric == "ffm" else 1

    def score(point: Point) -> float:
        if point not in points:
            points.append(point)
            try:
                tables.append(validate({name: [value] for name, value in point.items()}))
            except HidekitError as error:  # The value lies outside the setting's range.
                row = {name: point[name] for name in varied}
                tables.append(pd.DataFrame([row | {metric: math.nan, "error": str(error)}]))
        return sign * tables[points.index(point)][metric].astype(float).mean(skipna=False)

    tries = search(values, score, budget)
    numbered = pd.concat(dict(enumerate(tables, 1)), names=["try"])
    table = numbered.reset_index("try").reset_index(drop=True)
    if (best := best_try(tries)) is None:
        raise HidekitError(f"Every try failed: {listing(table['error'].dropna().unique(), 3)}")
    at_edge = next_point(values, tries) is not None
    summary = _summary(tries, best, varied, metric, sign)
    if at_edge:
        summary += "\nThe budget ran out with the best value at an edge."
    return Tuning(best.settings, sign * best.score, table, at_edge, summary)


def _summary(tries: list[Try], best: Try, varied: list[str], metric: str, sign: int) -> str:
    rows = [
        {name: attempt.settings[name] for name in varied}
        | {f"validation {metric}": round(sign * attempt.score, 2)}
        | {"": "best" if attempt is best else ""}
        for attempt in tries
    ]
    return pd.DataFrame(rows).to_string(index=False, na_rep="failed")


def search(
    values: Mapping[str, Sequence[Any]], score: Callable[[Point], float], budget: int
) -> list[Try]:
    """Score every combination of `values`, then go on outwards while the best lies at an edge.

    The combinations are all scored even if there are more than `budget`. The tries are returned
    in the order in which they were made.
    """
    tries = [Try(point, score(point)) for point in combinations(values)]
    while len(tries) < budget and (point := next_point(values, tries)):
        tries.append(Try(point, score(point)))
    return tries


def combinations(values: Mapping[str, Sequence[Any]]) -> list[Point]:
    """The last setting changes fastest."""
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def best_try(tries: Sequence[Try]) -> Try | None:
    """The earliest try with the highest score, or None if all failed."""
    scored = [attempt for attempt in tries if not math.isnan(attempt.score)]
    return max(scored, key=lambda attempt: attempt.score, default=None)


def next_point(values: Mapping[str, Sequence[Any]], tries: Sequence[Try]) -> Point | None:
    """The best try, with the first of its numbers that lies at an edge moved beyond that edge."""
    best = best_try(tries)
    if best is None:
        return None
    for name, given in values.items():
        if _can_be_extended(given):
            tried = sorted({attempt.settings[name] for attempt in tries})
            if value := _beyond(best.settings[name], tried):
                return best.settings | {name: value}
    return None


def _can_be_extended(given: Sequence[Any]) -> bool:
    numbers = all(isinstance(value, Real) and not isinstance(value, bool) for value in given)
    return numbers and len(set(given)) > 1 and min(given) > 0


def _beyond(best: float, tried: list[float]) -> float | None:
    """The next value outwards. None if `best` is not at an edge, or rounding gives no new one."""
    if best not in (tried[0], tried[-1]):
        return None
    neighbour = tried[1] if best == tried[0] else tried[-2]
    value = float(f"{best * best / neighbour:.1g}")
    if all(isinstance(number, Integral) for number in tried):
        value = round(value)
    if 0 < value < tried[0] or value > tried[-1]:
        return value
    return None
