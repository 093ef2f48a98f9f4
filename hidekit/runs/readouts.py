"""Other readouts of one finished training, computed from the bank and kept in memory."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar, get_args

from hidekit import progress
from hidekit.config import Config, Statistics
from hidekit.methods.hide import HiDe, remember
from hidekit.methods.scenarios import conclude
from hidekit.methods.sprompt import predict
from hidekit.readout.fit import Memory, Readout, fit_head, fit_router
from hidekit.runs.record import results, score
from hidekit.runs.run import Run
from hidekit.runs.store import Record

T = TypeVar("T")


def _router_key(config: Config, index: int) -> tuple[str, str, int]:
    return "router", replace(config, head="tap").key(), index


def _head_key(config: Config, index: int) -> tuple[str, str, int]:
    return "head", replace(config, router="tii").key(), index


class Readouts:
    """Gives the numbers that `run.vary` would store, but any stage first, and each part once.

    A stage's readout reads only that stage's statistics, so it is the one that a run would have
    fitted at the time.
    """

    def __init__(self, run: Run) -> None:
        assert isinstance(run._model, HiDe)
        self.run, self._model = run, run._model
        self._kept: dict[tuple[Any, ...], Any] = {}
        self._kept["memories", run.config.statistics] = self._model.memories
        self._kept["record", run.config.key()] = run.record
        last, readout = run.config.tasks - 1, self._model.readout
        self._kept[_router_key(run.config, last)] = readout.router
        self._kept[_head_key(run.config, last)] = readout.head

    def prepare(self) -> None:
        """Compute every kind of statistics ahead of need, unless that would run the backbone."""
        kinds = [kind for kind in get_args(Statistics) if ("memories", kind) not in self._kept]
        if not kinds:
            return
        bank, stream = self._model.bank, self.run._stream
        own = (bank.missing(stream.task(t).images, p) for t, p in enumerate(self._model.prompts))
        if not bank.missing(stream.train.images, None) and not any(own):
            for kind in kinds:
                self._memories(replace(self.run.config, statistics=kind))

    def has(self, config: Config) -> bool:
        return ("record", config.key()) in self._kept

    def stage(self, config: Config, index: int) -> Record:
        """The scores after task `index`."""
        return self._once(("stage", config.key(), index), lambda: self._score(config, index))

    def record(self, config: Config) -> Record:
        """The training run's record, with this readout's configuration and results."""

        def build() -> Record:
            history = [self.stage(config, index) for index in range(config.tasks)]
            own = {"id": f"a readout of {self.run.record['id']}", "probes": {}}
            return self.run.record | results(history) | own

        return self._once(("record", config.key()), build) | {"config": asdict(config)}

    def _score(self, config: Config, index: int) -> Record:
        bank, stream = self._model.bank, self.run._stream
        memories = self._memories(config)[: index + 1]
        router = self._once(
            _router_key(config, index),
            lambda: fit_router(config, memories, bank.device),
        )
        head = self._once(
            _head_key(config, index),
            lambda: fit_head(config, memories, bank.device),
        )
        readout, seen = (
            Readout(config, stream.task_sizes[: index + 1], router, head),
            stream.seen(index),
        )
        prediction = predict(readout, bank, self._model.prompts, seen.images, seen.tasks)
        return score(conclude(prediction, config.scenario, stream.task_sizes, seen.tasks), seen)

    def _memories(self, config: Config) -> list[Memory]:
        def build() -> list[Memory]:
            return [
                remember(config, self._model.bank, self.run._stream.task(index), memory.learned)
                for index, memory in enumerate(self._model.memories)
            ]

        return self._once(("memories", config.statistics), build)

    def _once(self, key: tuple[Any, ...], compute: Callable[[], T]) -> T:
        if key not in self._kept:
            progress.advance("readout", 0)  # A chance to cancel.
            self._kept[key] = compute()
        return self._kept[key]
