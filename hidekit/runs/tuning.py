"""Choosing a method's settings on validation images."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from numbers import Integral, Real
from typing import Any, NamedTuple

Point = dict[str, Any]
"""One value for each setting."""


class Try(NamedTuple):
    settings: Point
    score: float  # Higher is better. NaN if the try failed.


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
