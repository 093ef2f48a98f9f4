"""What a figure's definition, and so a notebook's cell, asks of a study."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hidekit.core import progress
from hidekit.core.files import digest, figures_folder, runs_folder
from hidekit.figures.saving import export
from hidekit.methods.presets import Values
from hidekit.runs.config import Config, configure, with_protocol
from hidekit.runs.records import source_of, title
from hidekit.runs.run import Run, start
from hidekit.runs.shelf import in_words
from hidekit.runs.sweep import METRICS, values_of
from hidekit.study.library import Call, Library

PAPER_BACKBONES = ("sup-21k", "ibot-21k", "ibot-1k", "dino-1k", "moco-1k")
_OF_STREAM = {"data", "tasks", "first_task", "classes_per_task"}


class IfRecorded(str):
    """A data set or backbone that a small scale shows where it has a record, and does not run."""


class Cell(NamedTuple):
    labels: Values
    config: Config
    needed: bool


class Shown(NamedTuple):
    """A figure or a table, and its findings."""

    item: Any
    findings: Any = None

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(*(part for part in self if part is not None))


class Definition(NamedTuple):
    draw: Callable[["Grid"], Shown]  # It begins by asking for its runs, and asks only once.
    calls: Sequence[Call]  # The probes that a record must answer for it.
    probed: str  # The only variant that they apply to, if not all.
    partial: bool  # Whether it can be drawn with runs missing.
    scales: Sequence[str]
    axes: Callable[["Grid"], Values]  # Added to those that it asks for.


DEFINITIONS: dict[str, Definition] = {}


def figure(
    name: str,
    *probes: Any,
    probed: str = "",
    partial: bool = False,
    scales: Sequence[str] = ("demo", "laptop", "overnight", "paper"),
    axes: Callable[["Grid"], Values] = lambda _: {},
) -> Callable[[Any], Any]:
    """Register a definition. Its body is also its notebook's cell, word for word."""

    def register(draw: Callable[[Grid], Shown]) -> Any:
        calls = [each if isinstance(each, tuple) else (each, {}) for each in probes]
        DEFINITIONS[name] = Definition(draw, calls, probed, partial, scales, axes)
        return draw

    return register


class Grid:
    """Runs at one scale, with `settings` changed in every one.

    They come from `out` and, unless `fresh`, from the records shipped with hidekit. A small scale
    runs only its own data and backbone, unless `whole_grid`.
    """

    def __init__(
        self,
        scale: str | None = None,
        *,
        out: str | Path | None = None,
        fresh: bool = False,
        whole_grid: bool = False,
        **settings: Any,
    ) -> None:
        self._given = with_protocol(settings)
        self.scale: str = configure(scale).scale
        self._settings = ({"recipe": "released"} if self.scale == "paper" else {}) | self._given
        self.config = configure(self.scale, **self._settings)
        self._out, self._fresh, self._whole_grid = runs_folder(out), fresh, whole_grid
        self._kept: dict[str, Any] = {}
        self._axes: Values = {}
        self._answer: Callable[[list[Cell]], Sequence[Run | None]] | None = None

    def runs(self, variants: Any, **axes: Any) -> pd.DataFrame:
        """A row for each variant and each combination of `axes`, after running what is missing.

        `variants` is a list of methods, or a dict of names and settings. An axis is a setting with
        one value or a list, or has a name of its own and is such a dict. Each row has the metrics,
        the `run` and its `source`.
        """
        cells = list(self._cells(variants, self._axes | axes))
        rows = []
        for (labels, config, _), run in zip(
            cells, (self._answer or self._make)(cells), strict=True
        ):
            about = {key: getattr(config, key) for key in ("method", "data", "backbone", "seed")}
            scores = {name: run.record[name] if run else float("nan") for name in METRICS}
            rows.append(
                labels | about | scores | {"source": run and source_of(run.record)} | {"run": run}
            )
        return pd.DataFrame(rows)

    def run(self, **settings: Any) -> Run:
        """One run, from a record if there is one."""
        return self.runs({"": settings})["run"][0]

    def keep(self, name: str, item: Any, findings: Any = None) -> Shown:
        """Show a figure or a table with its findings, and remember it for `save`."""
        self._kept[name] = item
        return Shown(item, findings)

    def save(self, folder: str | Path | None = None, **options: Any) -> None:
        """Export all that was kept, and say where. `options` go to `figures.export`."""
        for name, item in self._kept.items():
            first, *others = export(item, self._path(name, folder), **options)
            print(first.resolve(), "with", ", ".join(f.suffix[1:] for f in others))
        if not self._kept:
            print("There is no figure to export.")

    @property
    def seeds(self) -> list[int]:
        return [self.config.seed + turn for turn in range(3 if self.scale == "paper" else 1)]

    def backbones(self, *of_paper: str, also: Sequence[str] = ()) -> list[str]:
        """The paper's at `paper` scale, and otherwise the scale's own.

        `laptop` adds Sup-21K and `also`, which it shows where they have records.
        """
        if self.scale == "paper" and "backbone" not in self._given:
            return list(of_paper or PAPER_BACKBONES)
        more = self.scale == "laptop" and "backbone" not in self._given
        return [self.config.backbone, *map(IfRecorded, [*also, "sup-21k"] if more else [])]

    def benchmarks(self, *of_paper: str) -> list[str]:
        """The paper's data sets. At a smaller scale, its own stands in for CIFAR-100."""
        if "data" in self._given:
            return [self.config.data]
        kind = str if self.scale == "paper" else IfRecorded
        return [self.config.data if name == "cifar100" else kind(name) for name in of_paper]

    def streams(self, named: Mapping[str, Any]) -> dict[str, Values]:
        """Named settings, less those that this study fixes. Its own data replaces them all."""
        fixed = {*self._given, *(_OF_STREAM if "data" in self._given else ())}
        named = {"Your data": next(iter(named.values()))} if "data" in fixed else named
        return {
            name: {k: v for k, v in own.items() if k not in fixed} for name, own in named.items()
        }

    @property
    def short(self) -> Values:
        """A sweep's stream: on a CPU, 30 of CIFAR-100's classes in 5 tasks."""
        cut = self.scale in ("laptop", "overnight") and _OF_STREAM.isdisjoint(self._given)
        return {"tasks": 5, "classes_per_task": 6} if cut else {}

    def _cells(self, variants: Any, axes: Values) -> Iterator[Cell]:
        if not isinstance(variants, Mapping):
            variants = {getattr(m, "__name__", None) or title(m): {"method": m} for m in variants}
        named = {key: axis for key, axis in axes.items() if isinstance(axis, Mapping)}
        plain = {key: values_of(key, axis) for key, axis in axes.items() if key not in named}
        named |= {"variant": variants}
        for values in product(*plain.values()):
            point = with_protocol(dict(zip(plain, values, strict=True)))
            for names in product(*named.values()):
                labels, settings = dict(zip(named, names, strict=True)), self._settings | point
                for key, name in labels.items():
                    settings |= with_protocol(named[key][name])
                needed = self._whole_grid or IfRecorded not in map(type, settings.values())
                yield Cell(point | labels, configure(self.scale, **settings), needed)

    def _library(self) -> Library:
        return Library(self._out, self._fresh)

    def _make(self, cells: list[Cell]) -> list[Run | None]:
        library = self._library()
        found: dict[Config, Run | None] = {c.config: library.get(c.config) for c in cells}
        missing = [*dict.fromkeys(c.config for c in cells if c.needed and not found[c.config])]
        if len(missing) > 1:
            seconds = sum(each for _, each in library.estimates(missing))
            progress.say(f"{len(missing)} runs have no record yet: {in_words(seconds)} here.")
        found |= {config: start(config, self._out) for config in missing}
        return [found[cell.config] for cell in cells]

    def _path(self, name: str, folder: str | Path | None) -> Path:
        changed = f"-{digest(self.config.key())[:6]}" if self._given else ""
        return Path(folder or figures_folder()) / f"{name}-{self.scale}{changed}"
