"""The figures and tables that a study knows by name."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from hidekit.methods.presets import Values
from hidekit.study.findings import Findings
from hidekit.study.grid import Grid

if TYPE_CHECKING:
    from hidekit.study.scope import Scope

SMALL_SCALES = ("demo", "laptop", "overnight")
TWO_MODULES: dict[str, Values] = {
    "HiDe+, two modules": {
        "method": "hide+",
        "routing": "both",
        "damping": 0,
        "ensemble": "mean",
        "trained_tasks": 10,
    }
}
"""HiDe+ with a second, fixed module in place of damping. The whole benchmark has only this one."""
Drawn = tuple[Any, Findings | None]
"""A plot or a table, and its findings. Either may be None."""


class Figure(NamedTuple):
    """The runs that a figure or a table needs, and how to draw it.

    `draw` receives a row, as from `Study.runs`, for each run that has a record: at least one, but
    not always all.
    """

    grid: Grid
    draw: Callable[[pd.DataFrame], Drawn]


Declare = Callable[["Scope"], Figure]


class Definition(NamedTuple):
    declare: Declare
    scales: Collection[str]
    optional_at: Collection[str]


DEFINITIONS: dict[str, Definition] = {}


def figure(
    name: str,
    *,
    scales: Collection[str] = (*SMALL_SCALES, "paper"),
    optional_at: Collection[str] = (),
) -> Callable[[Declare], Declare]:
    """Register a function that declares a figure. Its body is also its cell in a notebook.

    The figure exists at `scales`. At those in `optional_at` it costs too much to make unasked, so
    `reproduce` makes it only by name or with `whole_grid`.
    """

    def register(declare: Declare) -> Declare:
        DEFINITIONS[name] = Definition(declare, scales, optional_at)
        return declare

    return register
