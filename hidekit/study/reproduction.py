"""Finding the records that the study needs, running what is missing, and drawing the results."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from hidekit.config import Config, configure
from hidekit.errors import HidekitError, check_choice, listing
from hidekit.figures import text
from hidekit.figures.accuracy import all_records
from hidekit.figures.canvas import Plot
from hidekit.figures.saving import export
from hidekit.figures.tables import Table
from hidekit.files import digest, figures_folder, runs_folder, shipped
from hidekit.runs import store
from hidekit.runs.estimate import estimate_seconds
from hidekit.runs.record import describe
from hidekit.runs.run import Run
from hidekit.runs.workers import Order, carry_out
from hidekit.study.ablations import ABLATIONS
from hidekit.study.apg import APG
from hidekit.study.baselines import BASELINES
from hidekit.study.experiment import PROBES, Found
from hidekit.study.extensions import EXTENSIONS
from hidekit.study.grid import Grid, Variant
from hidekit.study.plus import PLUS
from hidekit.validation import with_protocol

EXPERIMENTS = ABLATIONS | BASELINES | APG | EXTENSIONS | PLUS
Index = dict[str, list[store.Record]]


@dataclass(frozen=True)
class Finding:
    """Text that a notebook shows as Markdown."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_markdown_(self) -> str:
        return self.text


class Study:
    """The paper's figures and tables at one scale, with `settings` changed in every run.

    Records come from the runs under `out` and, unless `fresh`, from those shipped with hidekit.
    A small scale runs only the cells of a table that a CPU can afford, unless `whole_grid`.
    """

    names = tuple(EXPERIMENTS)

    def __init__(
        self,
        scale: str | None = None,
        *,
        out: str | Path | None = None,
        fresh: bool = False,
        whole_grid: bool = False,
        **settings: Any,
    ) -> None:
        settings = with_protocol(settings)
        self._base = configure(scale, **settings)
        self.scale: str = self._base.scale
        self._settings, self._out, self._fresh = settings, runs_folder(out), fresh
        self._grid, self._whole_grid = Grid(self._base, frozenset(settings)), whole_grid

    def __repr__(self) -> str:
        given = self._settings | ({} if self._out == runs_folder() else {"out": str(self._out)})
        given |= {"fresh": True} if self._fresh else {}
        given = {key: str(v) if isinstance(v, Path) else v for key, v in given.items()}
        arguments = [repr(self.scale), *(f"{key}={value!r}" for key, value in given.items())]
        return f"hidekit.study.Study({', '.join(arguments)})"

    def plan(self, *names: str) -> pd.DataFrame:
        """The runs that `names` (by default, all) still need, each with an estimate in seconds."""
        stored = [Config(**record["config"]) for _, record in store.records_in(self._out)]
        trainings, banks = {c.training_key() for c in stored}, set(map(_features, stored))
        rows = []
        for config, probes in self._missing(names):
            trained = (
                config.prompted or config.method == "hide+"
            ) and config.training_key() in trainings
            work = "training" if config.trains and not trained else "readout"
            seconds = estimate_seconds(config, trained=trained, features=_features(config) in banks)
            if "leakage" in probes:  # It trains a second model.
                seconds += estimate_seconds(config, features=True)
            changes = " ".join(f"{key}={value}" for key, value in config.changes().items())
            rows.append((changes, " + ".join([work, *probes]), seconds))
            trainings.add(config.training_key())
            banks.add(_features(config))
        return pd.DataFrame(rows, columns=["run", "work", "seconds"])

    def reproduce(
        self, *names: str, on: str = "here", slurm: Mapping[str, Any] | None = None
    ) -> None:
        """Run and probe whatever `names` (by default, all) still need, where `sweep` would.

        A run that fails stops no other. The failures are raised together at the end.
        """
        orders = [Order(config, partial(_probe, probes)) for config, probes in self._missing(names)]
        outcomes = carry_out(orders, self._out, on, slurm)
        if errors := [str(outcome) for outcome in outcomes if isinstance(outcome, HidekitError)]:
            causes = listing(dict.fromkeys(errors), most=3)
            raise HidekitError(f"{len(errors)} of {len(orders)} runs failed: {causes}")

    def show(self, name: str) -> Plot | Table:
        """A figure or a table, after running whatever it needs."""
        self.reproduce(name)
        return EXPERIMENTS[name].draw(self._groups(name, self._index()))

    def findings(self, *names: str) -> Finding:
        """What was measured, and whether the paper's claims held."""
        self.reproduce(*names)
        index = self._index()
        sections: dict[str, list[str]] = {}
        for name in self._chosen(names):
            groups = self._groups(name, index)
            if not any(groups.values()):
                sections.setdefault(f"Not run at {self.scale} scale", []).append(f"- `{name}`")
                continue
            lines = EXPERIMENTS[name].finding(groups).splitlines()
            sections.setdefault(text.markdown(describe(all_records(groups))), []).extend(lines)
        parts = [f"*{of}*\n\n" + "\n".join(dict.fromkeys(rows)) for of, rows in sections.items()]
        return Finding("\n\n".join(parts))

    def export(self, *names: str, folder: str | Path | None = None, **options: Any) -> list[Path]:
        """Redraw `names` (by default, all that have records) into `folder` or `figures/`.

        Nothing is trained or downloaded. `options` go to `figures.export`.
        """
        changed = f"-{digest(self._base.key())[:6]}" if self._settings else ""
        index, files = self._index(), []
        for name in self._chosen(names):
            groups, experiment = self._groups(name, index), EXPERIMENTS[name]
            if (any if experiment.partial else all)(groups.values()):
                path = Path(folder or figures_folder()) / f"{name}-{self.scale}{changed}"
                files += export(experiment.draw(groups), path, **options)
            elif names:
                raise HidekitError(
                    f"{name} has no records at {self.scale} scale; reproduce it first."
                )
        return files

    def records(self, *names: str) -> list[store.Record]:
        """The records that `names` (by default, all) have so far. Nothing is run."""
        index = self._index()
        found = (r for name in self._chosen(names) for r in all_records(self._groups(name, index)))
        return list({id(record): record for record in found}.values())

    def save_records(self, folder: str | Path) -> None:
        """Copy the study's records to `folder`, without local paths, as `data/records` has them."""
        for record in self.records():
            store.write_record(Path(folder) / f"{record['id']}.json", store.portable(record))

    def _chosen(self, names: Sequence[str]) -> list[str]:
        return list(
            names or (name for name in self.names if self.scale in EXPERIMENTS[name].scales)
        )

    def _configs(self, name: str) -> Iterator[tuple[Any, Config, Variant]]:
        check_choice("figure or table", name, self.names)
        if self.scale not in (scales := EXPERIMENTS[name].scales):
            raise HidekitError(f"{name} exists only at {' and '.join(scales)} scale.")
        variants = EXPERIMENTS[name].variants(self._grid)
        for turn in range(max(variant.seeds for variant in variants.values())):
            for label, variant in variants.items():
                settings = {**self._settings, **variant.changes, "seed": self._base.seed + turn}
                if turn < variant.seeds:
                    yield label, configure(self.scale, **settings), variant

    def _index(self) -> Index:
        """Every record by its configuration, the user's own first and the newest of those first."""
        own = sorted(store.records_in(self._out), key=lambda run: -_modified(run[0]))
        records = [record for _, record in own]
        if not self._fresh:
            files = sorted((shipped("data") / "records").glob("*.json"))
            # Where a configuration has both, fp32 comes first: the ablations share its trainings.
            records += sorted(map(store.read_record, files), key=lambda r: r["precision"] != "fp32")
        index: Index = {}
        for record in records:
            config = Config(**record["config"])
            if self._base.precision in ("auto", record["precision"]):
                index.setdefault(config.key(), []).append(record)
        return index

    def _groups(self, name: str, index: Index) -> Found:
        groups: dict[Any, list[store.Record]] = {}
        for label, config, variant in self._configs(name):
            found = _with_probes(index.get(config.key(), []), variant.probes)
            groups.setdefault(label, []).extend(found[:1])
        return groups

    def _missing(self, names: Sequence[str]) -> list[tuple[Config, list[str]]]:
        index = self._index()
        missing: dict[str, tuple[Config, list[str]]] = {}
        for name in self._chosen(names):
            for _, config, (_, probes, _, needed) in self._configs(name):
                found = _with_probes(index.get(config.key(), []), probes)
                if (needed or self._whole_grid) and not found:
                    missing.setdefault(config.key(), (config, []))[1].extend(probes)
        return [(config, list(dict.fromkeys(probes))) for config, probes in missing.values()]


def _with_probes(records: list[store.Record], probes: Sequence[str]) -> list[store.Record]:
    return [record for record in records if all(probe in record["probes"] for probe in probes)]


def _modified(folder: Path) -> float:
    return (folder / store.RECORD).stat().st_mtime


def _features(config: Config) -> tuple[str, str, int]:
    return config.data, config.backbone, config.image_size


def _probe(names: Sequence[str], run: Run) -> None:
    for name in names:
        _store_probe(run.folder, name, PROBES[name](run))


def _store_probe(folder: Path, name: str, table: pd.DataFrame) -> None:
    columns = {
        column: json.loads(table[column].to_json(orient="values", double_precision=4))
        for column in table
    }
    store.amend_record(folder, lambda old: old | {"probes": old["probes"] | {name: columns}})
