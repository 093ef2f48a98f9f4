"""The runs that a study can read: the user's own, and the records that come with hidekit."""

import json
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from hidekit.core.errors import Absent
from hidekit.core.files import runs_folder, shipped
from hidekit.runs import store
from hidekit.runs.config import Config, configure
from hidekit.runs.records import SHIPPED, Record, config_of, source_of
from hidekit.runs.run import Run
from hidekit.runs.shelf import Shelf, in_words
from hidekit.study.grid import Probe


class NotRecorded(Absent):
    """A result or a model would need training. The message gives the cost and the call."""


class Replay(Run):
    """A run whose record answers the probes that it holds. A shipped one has no model."""

    def _stored_probe(self, key: str) -> Any:
        return self.record["probes"].get(key)

    def _stored_folder(self) -> Path:
        if source_of(self.record) == SHIPPED:
            how = Library(self.folder.parent).how_to_make(self.config)
            raise NotRecorded(f"This needs the model, which a shipped record lacks. {how}")
        return self.folder


class Library(Shelf):
    """The user's runs are found by content. Shipped ones go by settings, and need no data."""

    def __init__(self, out: Path, fresh: bool = False) -> None:
        super().__init__(out)
        self._fresh = fresh

    def get(self, config: Config, probes: Sequence[Probe] = ()) -> Replay | None:
        """A run whose record has the answers of these `probes`."""
        for folder, record in self._candidates(config):
            if has_answers(record, probes):
                return Replay(folder, record | config.as_record())
        return None

    def require(self, config: Config) -> Replay:
        if run := self.get(config):
            return run
        raise NotRecorded(f"This run has no record. {self.how_to_make(config)}")

    def how_to_make(self, config: Config) -> str:
        return f"{call_for(config, self.out)} makes it, in {in_words(self.seconds(config))} here."

    def _candidates(self, config: Config) -> Iterator[tuple[Path, Record]]:
        if made_here := self.find(config):
            yield made_here
        record = None if self._fresh else _shipped().get(config.key())
        if record and config.precision in ("auto", record["precision"]):
            yield self.out / record["id"], record | {"source": SHIPPED}


def recorded(scale: str | None = None, *, out: str | Path | None = None, **settings: Any) -> Run:
    """The run that `hidekit.run` would give, from your runs or else from the shipped records.

    It trains and downloads nothing, and raises `NotRecorded` if neither has it.
    """
    return Library(runs_folder(out)).require(configure(scale, **settings))


def call_for(config: Config, out: Path) -> str:
    """The Python that makes a run."""
    arguments = config.changes(unread=False)
    if out != runs_folder():
        arguments["out"] = str(out)
    return f"hidekit.run({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


@cache
def _shipped() -> dict[str, Record]:
    records = map(store.read_record, sorted((shipped("data") / "records").glob("*.json")))
    return {config_of(record).key(): record for record in records}


def key_of(probe: Probe) -> str:
    """The name under which a record holds a probe's answer, such as `embeddings(seed=1)`."""
    call = partial(probe)  # A partial of a partial is flattened.
    return vars(call.func)["key"](*call.args, **call.keywords)


def has_answers(record: Record, probes: Sequence[Probe]) -> bool:
    return all(key_of(probe) in record["probes"] for probe in probes)


def store_probes(probes: Sequence[Probe], run: Run) -> None:
    """Add their answers to the run's record."""
    for probe in probes:
        if has_answers(run.record, [probe]):
            continue
        result = probe(run)
        answer = json.loads(result.to_json(double_precision=4))
        if result.ndim == 2:
            answer = {column: list(cells.values()) for column, cells in answer.items()}
        store.amend_record(run.folder, partial(_with_answer, key_of(probe), answer))


def _with_answer(key: str, answer: Any, record: Record) -> Record:
    return record | {"probes": record["probes"] | {key: answer}}
