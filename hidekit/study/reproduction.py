"""The study's figures and tables by name: planning their runs, making them, and drawing them."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from hidekit.core import progress
from hidekit.core.errors import HidekitError, check_choice, listing
from hidekit.core.files import runs_folder
from hidekit.figures.saving import export
from hidekit.figures.style import literal_style
from hidekit.runs import store
from hidekit.runs.config import Config
from hidekit.runs.records import Record, portable
from hidekit.runs.run import Run
from hidekit.runs.shelf import in_words
from hidekit.runs.workers import Order, carry_out
from hidekit.study import ablations, apg, beyond, empirical, inside  # noqa: F401
from hidekit.study.findings import Findings
from hidekit.study.grid import DEFINITIONS, Cell, Grid, Shown
from hidekit.study.library import Call, Library, key_of, store_probes


class _Asked(Exception):
    """Stops a definition once it has named its runs."""


class Study(Grid):
    """The papers' figures and tables at one scale, with `settings` changed in every run."""

    names = tuple(DEFINITIONS)

    def __repr__(self) -> str:
        given = self._given | ({} if self._out == runs_folder() else {"out": str(self._out)})
        given |= {"fresh": True} if self._fresh else {}
        given = {key: str(v) if isinstance(v, Path) else v for key, v in given.items()}
        arguments = [repr(self.scale), *(f"{key}={value!r}" for key, value in given.items())]
        return f"hidekit.study.Study({', '.join(arguments)})"

    def plan(self, *names: str) -> pd.DataFrame:
        """The runs that `names` (by default, all) still need, each with an estimate in seconds."""
        missing, rows = self._missing(names, library := self._library()), []
        for (config, calls), (work, seconds) in zip(
            missing.items(), library.estimates(missing), strict=True
        ):
            probes = [probe.__name__ for probe, _ in calls]
            if "leakage" in probes:  # It trains a second model.
                seconds += library.seconds(config, features=True, again=True)
            changes = " ".join(f"{key}={value}" for key, value in config.changes().items())
            rows.append((changes, " + ".join(dict.fromkeys([work, *probes])), seconds))
        return pd.DataFrame(rows, columns=["run", "work", "seconds"])

    def reproduce(
        self, *names: str, on: str = "here", slurm: Mapping[str, Any] | None = None
    ) -> None:
        """Run and probe whatever `names` (by default, all) still need, where `sweep` would.

        A run that fails stops no other. The failures are raised together at the end.
        """
        missing = self._missing(names, library := self._library())
        if len(missing) > 1 and on == "here":
            seconds = sum(each for _, each in library.estimates(missing))
            progress.say(f"{len(missing)} runs have no record yet: {in_words(seconds)} here.")
        orders = [Order(config, partial(store_probes, calls)) for config, calls in missing.items()]
        outcomes = carry_out(orders, self._out, on, slurm)
        if errors := [str(outcome) for outcome in outcomes if isinstance(outcome, HidekitError)]:
            causes = listing(dict.fromkeys(errors), most=3)
            raise HidekitError(f"{len(errors)} of {len(orders)} runs failed: {causes}")

    def show(self, name: str) -> Any:
        """A figure or a table, after running whatever it needs."""
        self.reproduce(name)
        return self._draw(name, self._found(name, self._library())).item

    def findings(self, *names: str) -> Findings:
        """For each claim: the paper's value, ours with its interval, and the verdict."""
        self.reproduce(*names)
        library, parts = self._library(), []
        for name in self._chosen(names):
            found = self._found(name, library)
            own = self._draw(name, found).findings if any(found) else None
            absent = (
                f"`{name}` tests no claim."
                if any(found)
                else f"Not run at {self.scale} scale: `{name}`."
            )
            parts.append(own.text if own else absent)
        return Findings("\n\n".join(dict.fromkeys(parts)))

    def export(self, *names: str, folder: str | Path | None = None, **options: Any) -> list[Path]:
        """Redraw `names` (by default, all that have records) into `folder` or `figures/`.

        Nothing is trained or downloaded. `options` go to `figures.export`.
        """
        library, files = self._library(), []
        for name in self._chosen(names):
            found, cells = self._found(name, library), self._asked(name)
            lacking = any(cell.needed and not run for cell, run in zip(cells, found, strict=True))
            if lacking and names and not (any(found) and DEFINITIONS[name].partial):
                raise HidekitError(
                    f"{name} lacks records at {self.scale} scale; reproduce it first."
                )
            if names or (any(found) and (DEFINITIONS[name].partial or not lacking)):
                files += export(self._draw(name, found).item, self._path(name, folder), **options)
        return files

    def records(self, *names: str) -> list[Record]:
        """The records that `names` (by default, all) have so far. Nothing is run."""
        library = self._library()
        runs = (run for name in self._chosen(names) for run in self._found(name, library) if run)
        return list({run.record["id"]: run.record for run in runs}.values())

    def save_records(self, folder: str | Path) -> None:
        """Copy the study's records to `folder`, without local paths, as `data/records` has them."""
        for record in self.records():
            record.pop("source", None)
            store.write_record(Path(folder) / f"{record['id']}.json", portable(record))

    def _chosen(self, names: Sequence[str]) -> Sequence[str]:
        return names or [name for name in self.names if self.scale in DEFINITIONS[name].scales]

    def _call(self, name: str, answer: Callable[[list[Cell]], Sequence[Run | None]]) -> Shown:
        check_choice("figure or table", name, self.names)
        if self.scale not in (definition := DEFINITIONS[name]).scales:
            raise HidekitError(f"{name} exists only at {' and '.join(definition.scales)} scale.")
        study = copy(self)
        study._answer, study._axes, study._kept = answer, definition.axes(self), {}
        with literal_style():
            return definition.draw(study)

    def _draw(self, name: str, found: list[Run | None]) -> Shown:
        return self._call(name, lambda _: found)

    def _asked(self, name: str) -> list[Cell]:
        def stop(cells: list[Cell]) -> Any:
            raise _Asked(cells)

        try:
            self._call(name, stop)
        except _Asked as asked:
            return asked.args[0]
        raise AssertionError(f"{name} asks for no runs.")

    def _found(self, name: str, library: Library) -> list[Run | None]:
        return [library.get(cell.config, _calls(name, cell)) for cell in self._asked(name)]

    def _missing(self, names: Sequence[str], library: Library) -> dict[Config, list[Call]]:
        missing: dict[str, tuple[Config, dict[str, Call]]] = {}
        for name in self._chosen(names):
            for cell in self._asked(name):
                if cell.needed and not library.get(cell.config, calls := _calls(name, cell)):
                    _, wanted = missing.setdefault(cell.config.key(), (cell.config, {}))
                    wanted |= {key_of(call): call for call in calls}
        return {config: list(calls.values()) for config, calls in missing.values()}


def _calls(name: str, cell: Cell) -> Sequence[Call]:
    definition = DEFINITIONS[name]
    return definition.calls if definition.probed in ("", cell.labels["variant"]) else ()
