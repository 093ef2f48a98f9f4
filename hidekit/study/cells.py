"""The runs of a grid, one by one: their results, and the cost of those that are missing."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from hidekit.core import progress
from hidekit.core.errors import listing
from hidekit.methods.presets import Values
from hidekit.runs.config import Config, warn_of_unread
from hidekit.runs.records import source_of, title
from hidekit.runs.run import Run
from hidekit.runs.shelf import in_words
from hidekit.runs.sweep import METRICS
from hidekit.study.grid import Grid, Probe
from hidekit.study.library import Library, key_of


class Cell(NamedTuple):
    """One run of a figure: its place in the grid, and the probes that its record must answer."""

    labels: Values
    config: Config
    probes: Sequence[Probe]


Missing = dict[Config, list[Probe]]
"""Runs to make, each with the probes to store in its record."""


def results_of(cells: Sequence[Cell], runs: Sequence[Run | None]) -> pd.DataFrame:
    """A row for each cell that has a run."""
    about = ("method", "data", "backbone", "seed")
    rows = [
        cell.labels
        | {key: getattr(cell.config, key) for key in about}
        | {metric: run.record[metric] for metric in METRICS}
        | {"source": source_of(run.record), "run": run}
        for cell, run in zip(cells, runs, strict=True)
        if run is not None
    ]
    if not rows:
        return pd.DataFrame(columns=["variant", *about, *METRICS, "source", "run"])
    return pd.DataFrame(rows)


def by_run(cells: Sequence[Cell]) -> Missing:
    """Each distinct run of `cells`, with all of the probes that they ask of it."""
    configs: dict[str, Config] = {}
    probes: dict[str, dict[str, Probe]] = {}
    for cell in cells:
        key = cell.config.key()
        configs.setdefault(key, cell.config)
        probes.setdefault(key, {}).update({key_of(probe): probe for probe in cell.probes})
    return {config: list(probes[key].values()) for key, config in configs.items()}


def plan_of(missing: Missing, library: Library) -> pd.DataFrame:
    rows = []
    for config, (work, seconds) in zip(missing, library.estimates(missing), strict=True):
        probes = [key_of(probe).partition("(")[0] for probe in missing[config]]
        if trainings := probes.count("leakage") + probes.count("as_published"):
            seconds += trainings * library.seconds(config, again=True)
        changes = " ".join(f"{key}={value}" for key, value in config.changes().items())
        rows.append((changes, " + ".join(dict.fromkeys([work, *probes])), seconds))
    return pd.DataFrame(rows, columns=["run", "work", "seconds"])


def announce(missing: Missing, library: Library) -> None:
    if len(missing) > 1:
        seconds = plan_of(missing, library)["seconds"].sum()
        progress.say(f"{len(missing)} runs have no record yet: {in_words(seconds)} here.")


def describe(cells: Sequence[Cell]) -> str:
    """Such as "L2P, DualPrompt and 3 more (CIFAR-100 with DINO-1K)"."""
    names = (cell.labels["variant"] for cell in cells)
    variants = dict.fromkeys(name[0] if isinstance(name, tuple) else name for name in names)
    configs = [cell.config for cell in cells]
    places = dict.fromkeys(f"{title(c.data)} with {title(c.backbone)}" for c in configs)
    where, seeds = listing(places, most=2), sorted({config.seed for config in configs})
    if seeds != [0]:
        where += f"; seed {listing(seeds)}"
    return f"{listing(variants, most=3)} ({where})"


def check_settings(grid: Grid, cells: Sequence[Cell]) -> None:
    """Warn of each of the grid's settings that no method which is given it reads."""
    methods: dict[str, list[str]] = {}
    for (_, settings), cell in zip(grid.points(), cells, strict=True):
        for key in settings:
            methods.setdefault(key, []).append(cell.config.method)
    for key, given_to in methods.items():
        warn_of_unread([key], given_to, depth=4)
