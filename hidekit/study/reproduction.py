"""A study: reading its figures from records, and making the runs that they lack."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Markdown

from hidekit import figures
from hidekit.core import progress
from hidekit.core.errors import HidekitError, listing
from hidekit.core.files import digest, figures_folder, runs_folder
from hidekit.figures import text
from hidekit.figures.style import literal_style
from hidekit.methods import METHODS
from hidekit.methods.presets import Values
from hidekit.runs import store
from hidekit.runs.config import Config
from hidekit.runs.records import Record, portable
from hidekit.runs.run import Run, start
from hidekit.runs.shelf import in_words
from hidekit.runs.tuning import Tuning, tune
from hidekit.runs.workers import Order, carry_out

# Importing these registers their figures.
from hidekit.study import (  # noqa: F401
    ablations,
    apg,
    audit,
    beyond,
    claims,
    empirical,
    gap,
    inside,
    tuning,
)
from hidekit.study.cells import (
    Cell,
    Missing,
    announce,
    by_run,
    check_settings,
    describe,
    plan_of,
    results_of,
)
from hidekit.study.definitions import DEFINITIONS, Drawn, Figure
from hidekit.study.findings import Findings, combine
from hidekit.study.grid import Grid
from hidekit.study.keeping import Keeper, Shown, with_present_globals
from hidekit.study.library import Library, NotRecorded, Replay, has_answers, store_probes
from hidekit.study.scope import Scope


class Study(Scope):
    """The papers' figures and tables at one scale, with `settings` changed in every run.

    Records come from the runs in `out` and, unless `fresh`, from those shipped with hidekit. Only
    `reproduce`, `runs`, `run` and `tune` train; but at `demo` scale, so does showing a figure.
    """

    names = tuple(DEFINITIONS)

    def __init__(
        self,
        scale: str | None = None,
        *,
        out: str | Path | None = None,
        fresh: bool = False,
        whole_grid: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(scale, settings, fresh, whole_grid)
        self.out = runs_folder(out)
        self._keeper = Keeper()
        # A user's class without a version is never found on disk, so its last run is noted here.
        self._last_made: dict[tuple[str, type], Path] = {}

    def __repr__(self) -> str:
        given = {key: str(v) if isinstance(v, Path) else v for key, v in self.given.items()}
        if self.out != runs_folder():
            given["out"] = str(self.out)
        given |= {key: True for key in ("fresh", "whole_grid") if getattr(self, key)}
        arguments = [repr(self.scale), *(f"{key}={value!r}" for key, value in given.items())]
        return f"hidekit.study.Study({', '.join(arguments)})"

    # Training.

    def runs(self, variants: Any, **axes: Any) -> pd.DataFrame:
        """A row for each run of `Grid(variants, **axes)`, after making those that have no record.

        Each row has its `variant`, its value on each axis, the metrics, the `run` and its `source`.
        """
        grid, library = Grid(variants, **axes), self._library()
        cells = self._cells(grid)
        check_settings(grid, cells)
        found: dict[Config, Run | None] = {cell.config: library.get(cell.config) for cell in cells}
        missing: Missing = {config: [] for config, run in found.items() if run is None}
        announce(missing, library)
        for config in missing:
            found[config] = run = start(config, self.out)
            self._last_made[config.key(), config.method_class] = run.folder
        return results_of(cells, [found[cell.config] for cell in cells])

    def run(self, **settings: Any) -> Run:
        """One run, which is made if it has no record."""
        return self.runs({"": settings})["run"][0]

    def reproduce(
        self, *names: str, on: str = "here", slurm: Mapping[str, Any] | None = None
    ) -> None:
        """Run and probe whatever `names` (by default, all) still need, where `sweep` would.

        A run that fails stops no other. The failures are raised together at the end.
        """
        library = self._library()
        missing = self._missing(names, library)
        if on == "here":
            announce(missing, library)
        orders = [Order(config, partial(store_probes, missing[config])) for config in missing]
        errors = []
        for config, outcome in zip(missing, carry_out(orders, self.out, on, slurm), strict=True):
            if isinstance(outcome, Path):
                self._last_made[config.key(), config.method_class] = outcome
            else:
                errors.append(str(outcome))
        if errors:
            causes = listing(dict.fromkeys(errors), most=3)
            raise HidekitError(f"{len(errors)} of {len(orders)} runs failed: {causes}")

    def tune(self, method: str | type, budget: int = 5) -> Tuning:
        """Search a method's `lr`, and then its `head_lr`, as the study does for its own methods.

        Each search is a call of `hidekit.tune` with this `budget`. The better one is returned.
        """
        if not self.configure(method=method).method_class.trains:
            raise HidekitError(f"{method} trains nothing, so it has no rate to tune.")
        usual: Values = self.given | {"method": method, "budget": budget, "out": self.out}
        searches = tuning.searches(method, self.config.backbone)
        found = [tune(self.scale, **usual | rates) for rates in searches]
        return max(found, key=lambda search: search.score)

    # Reading.

    def plan(self, *names: str) -> pd.DataFrame:
        """The runs that `names` (by default, all) still need, each with an estimate in seconds."""
        library = self._library()
        return plan_of(self._missing(names, library), library)

    def cells(self, *names: str) -> list[Cell]:
        """Every run that `names` (by default, all) ask for, whether it has a record or not."""
        grids = [self.figure(name).grid for name in names or self._all()]
        return [cell for grid in grids for cell in self._cells(grid)]

    def read(self, variants: Any, **axes: Any) -> pd.DataFrame:
        """The rows of `runs` that have a record."""
        cells = self._cells(grid := Grid(variants, **axes))
        check_settings(grid, cells)
        return results_of(cells, self._find(cells, self._library()))

    def recorded(self, **settings: Any) -> Run:
        """One run from its record. Lacking one, it raises `NotRecorded`, or trains at `demo`."""
        if self.scale == "demo":
            return self.run(**settings)
        return self._library().require(self.configure(**settings))

    def records(self, *names: str) -> list[Record]:
        """The records that `names` (by default, all) have so far."""
        runs = self._find(self.cells(*names), self._library())
        return list({run.record["id"]: run.record for run in runs if run}.values())

    def draw(
        self,
        name: str,
        grid: Grid | None = None,
        draw: Callable[[pd.DataFrame], Drawn] | None = None,
    ) -> Shown:
        """Show a figure with its findings and the cost of what it lacks, and keep it for `save`.

        A `grid` and a function to `draw` it make a figure of your own, which `reproduce`, `plan`
        and the rest then know by that `name`.
        """
        self._keeper.failed.add(name)  # Until it is kept again.
        if grid is not None and draw is not None:
            check_settings(grid, self._cells(grid))
            self._from_cells[name] = Figure(grid, with_present_globals(draw))
        elif grid is not None or draw is not None:
            raise HidekitError("A figure of your own needs both a grid and a function to draw it.")
        self._make_at_demo_scale([name])
        shown = self._read(name, self._library())
        return self._keeper.keep(name, shown.item, shown.findings, shown.missing)

    def show(self, name: str) -> Any:
        """A figure or a table, from the records that it has. With none, it raises `NotRecorded`."""
        self._make_at_demo_scale([name])
        shown = self._read(name, self._library())
        if shown.item is None:
            raise NotRecorded(shown.missing)
        if shown.missing:
            progress.say(shown.missing)
        return shown.item

    def findings(self, *names: str) -> Findings:
        """The verdicts on the claims of `names` (by default, all), and what they lack."""
        names = names or self._all()
        self._make_at_demo_scale(names)
        library = self._library()
        shown = [self._read(name, library) for name in names]
        lacking = Findings([], [], [each.missing for each in shown if each.missing])
        return combine(*(each.findings for each in shown), lacking) or lacking

    def keep(self, name: str, item: Any, findings: Findings | None = None) -> Shown:
        """Show a figure or a table with its findings, and keep it for `save`."""
        return self._keeper.keep(name, item, findings)

    def summary(self) -> Markdown:
        """The findings of all that was kept, in a line for each question."""
        kept = self._keeper.current()
        findings = combine(*(shown.findings for shown in kept.values()))
        parts = [findings.in_brief() if findings else "There are no findings yet."]
        if lacking := [name for name, shown in kept.items() if shown.missing]:
            parts.append(text.markdown(f"Some runs are missing from: {', '.join(lacking)}."))
        return Markdown("\n\n".join(parts))

    # Exporting.

    def save(self, folder: str | Path | None = None, **options: Any) -> None:
        """Export all that was kept, and say where. `options` go to `figures.export`."""
        for name, shown in self._keeper.shown.items():
            if name in self._keeper.failed:
                print(f"{name} is left out: its cell failed when it last ran.")
            elif shown.item is None and shown.findings is None:
                print(f"{name} is left out: it lacks records.")
            else:
                for first, *others in self._write(name, shown, folder, options):
                    print(first.resolve(), "with", ", ".join(file.suffix[1:] for file in others))
        if not self._keeper.shown:
            print("There is no figure to export.")

    def export(self, *names: str, folder: str | Path | None = None, **options: Any) -> list[Path]:
        """Draw `names` (by default, all that have records) into `folder` or `figures/`.

        Nothing is trained or downloaded. `options` go to `figures.export`.
        """
        library, files = self._library(), []
        for name in names or self._all():
            shown = self._read(name, library, costed=bool(names))
            if names and shown.item is None:
                raise NotRecorded(shown.missing)
            if shown.missing:
                progress.say(shown.missing)
            for written in self._write(name, shown, folder, options):
                files += written
        return files

    def save_records(self, folder: str | Path) -> None:
        """Copy the study's records to `folder`, without local paths, as `data/records` has them."""
        for record in self.records():
            record.pop("source", None)
            store.write_record(Path(folder) / f"{record['id']}.json", portable(record))

    def _write(
        self, name: str, shown: Shown, folder: str | Path | None, options: Values
    ) -> list[list[Path]]:
        """The files of the figure, and those of its findings."""
        stem = f"{name}-{self.scale}"
        if self.given:
            stem += f"-{digest(self.config.key())[:6]}"
        parts = {stem: shown.item, f"{stem}-findings": shown.findings}
        return [
            figures.export(part, Path(folder or figures_folder()) / file, **options)
            for file, part in parts.items()
            if part is not None
        ]

    def _library(self) -> Library:
        return Library(self.out, self.fresh)

    def _all(self) -> tuple[str, ...]:
        defined = [name for name, each in DEFINITIONS.items() if self.scale in each.scales]
        return tuple(dict.fromkeys([*defined, *self._from_cells]))

    def _is_optional(self, name: str) -> bool:
        optional_at = DEFINITIONS[name].optional_at if name in DEFINITIONS else ()
        return self.scale in optional_at and not self.whole_grid

    def _cells(self, grid: Grid) -> list[Cell]:
        return [
            Cell(labels, self.configure(**settings), grid.probes_of(labels["variant"]))
            for labels, settings in grid.points()
        ]

    def _find(self, cells: Sequence[Cell], library: Library) -> list[Run | None]:
        return [library.get(cell.config, cell.probes) or self._made_for(cell) for cell in cells]

    def _made_for(self, cell: Cell) -> Run | None:
        """The run that this study last made of a user's class."""
        folder = self._last_made.get((cell.config.key(), cell.config.method_class))
        if folder is None or cell.config.method in METHODS or not folder.exists():
            return None
        record = store.read_record(folder / store.RECORD)
        return Replay(folder, record) if has_answers(record, cell.probes) else None

    def _missing(self, names: Sequence[str], library: Library) -> Missing:
        names = names or [name for name in self._all() if not self._is_optional(name)]
        cells = self.cells(*names)
        return by_run([cell for cell in cells if not library.get(cell.config, cell.probes)])

    def _make_at_demo_scale(self, names: Sequence[str]) -> None:
        cheap = [name for name in names if not self._is_optional(name)]
        if self.scale == "demo" and cheap:
            self.reproduce(*cheap)

    def _read(self, name: str, library: Library, costed: bool = True) -> Shown:
        figure = self.figure(name)
        cells = self._cells(figure.grid)
        runs = self._find(cells, library)
        item, findings = None, None
        if any(runs):
            with literal_style():
                item, findings = figure.draw(results_of(cells, runs))
        lacking = [cell for cell, run in zip(cells, runs, strict=True) if run is None]
        if not (lacking and costed):
            return Shown(item, findings)
        plan = plan_of(by_run(lacking), library)
        sentence = (
            f"At {self.scale} scale, {name} lacks {describe(lacking)}. "
            f'study.reproduce("{name}") makes {"that run" if len(plan) == 1 else "those runs"}, '
            f"in {in_words(plan['seconds'].sum())} here."
        )
        return Shown(item, findings, sentence)
