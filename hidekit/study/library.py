"""The runs that a study can draw on: the user's own, and the records that hidekit ships."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from hidekit.core.errors import Absent
from hidekit.core.files import shipped
from hidekit.runs import store
from hidekit.runs.config import Config
from hidekit.runs.records import SHIPPED, Record, config_of, source_of
from hidekit.runs.run import Run, start
from hidekit.runs.shelf import Shelf

Call = tuple[Callable[..., Any], dict[str, Any]]
"""A probe, and its arguments after the run."""


class Replay(Run):
    """A run whose record answers the probes that it holds.

    A shipped record has no model. Whatever needs one makes the run here, and this becomes that run.
    """

    def _stored_probe(self, key: str) -> Any:
        return self.record["probes"].get(key)

    def _stored_folder(self) -> Path:
        if source_of(self.record) == SHIPPED:
            try:
                made = start(self.config, self.folder.parent)
            except Absent as error:
                raise Absent(f"This needs more than the shipped record. {error}") from None
            Run.__init__(self, made.folder, made.record)
        return self.folder


class Library(Shelf):
    """The user's runs are found by content. Shipped ones go by settings, and need no data."""

    def __init__(self, out: Path, fresh: bool) -> None:
        super().__init__(out)
        self._fresh = fresh

    def get(self, config: Config, calls: Sequence[Call] = ()) -> Replay | None:
        """A run whose record has answers to these `calls`."""
        for folder, record in self._candidates(config):
            if all(key_of(call) in record["probes"] for call in calls):
                return Replay(folder, record | {"config": asdict(config)})
        return None

    def _candidates(self, config: Config) -> Iterator[tuple[Path, Record]]:
        if own := self.find(config):
            yield own
        record = None if self._fresh else _shipped().get(config.key())
        if record and config.precision in ("auto", record["precision"]):
            yield self.out / record["id"], record | {"source": SHIPPED}


@cache
def _shipped() -> dict[str, Record]:
    records = map(store.read_record, sorted((shipped("data") / "records").glob("*.json")))
    return {config_of(record).key(): record for record in records}


def key_of(call: Call) -> str:
    return vars(call[0])["key"](**call[1])


def store_probes(calls: Sequence[Call], run: Run) -> None:
    """Add their answers to the run's record."""
    for probe, arguments in calls:
        if (key := key_of((probe, arguments))) not in run.record["probes"]:
            result = probe(run, **arguments)
            plain = json.loads(result.to_json(double_precision=4))
            kept = {key: {k: [*v.values()] if result.ndim == 2 else v for k, v in plain.items()}}
            store.amend_record(run.folder, lambda r, new=kept: r | {"probes": r["probes"] | new})  # type: ignore[misc]
