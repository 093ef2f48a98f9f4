"""Other readouts of one finished training, computed from the bank and kept in memory."""

from collections.abc import Callable
from typing import Any, TypeVar

from hidekit.core import progress
from hidekit.core.tensors import State
from hidekit.methods.hide.method import HiDe
from hidekit.methods.hide.wtp import LEARNED
from hidekit.runs.config import Config
from hidekit.runs.records import Record
from hidekit.runs.run import Run
from hidekit.runs.scoring import results, score, with_metrics

T = TypeVar("T")
_OTHER: Any = {"router": {"head": "tap"}, "head": {"router": "tii"}}  # Neither reads the other.


class Readouts:
    """Gives the numbers that `run.vary` would store, but any stage first, and each part once.

    A stage's readout reads only that stage's statistics, so it is the one that a run would have
    fitted at the time.
    """

    def __init__(self, run: Run) -> None:
        assert isinstance(run._model, HiDe)
        self.run, self._model, self._stream = run, run._model, run._stream
        self.stages = range(len(run.accuracy))
        kept = {k: v for k, v in self._model.kept.items() if not k.startswith(("router.", "head."))}
        self._kept: dict[tuple[Any, ...], Any] = {
            ("statistics", run.config.statistics): kept,
            ("record", run.config.key()): run.record,
        }

    def has(self, config: Config) -> bool:
        return ("record", config.key()) in self._kept

    def stage(self, config: Config, index: int) -> Record:
        """The scores after task `index`."""
        return self._once(("stage", config.key(), index), lambda: self._score(config, index))

    def record(self, config: Config) -> Record:
        """The training run's record, with this readout's configuration and results."""

        def build() -> Record:
            scores = results([self.stage(config, index) for index in self.stages])
            about = {"id": f"a readout of {self.run.record['id']}", "probes": {}}
            return with_metrics(self.run.record | scores | about | config.as_record())

        return self._once(("record", config.key()), build) | config.as_record()

    def prepare(self, config: Config) -> None:
        """Fit its router and head for every stage, unless that needs the backbone."""
        model, train = self._model, self._stream.train
        prompted = ((train.select(train.tasks == t).images, p) for t, p in enumerate(model.prompts))
        if not any(model.bank.missing(*pair) for pair in [*prompted, (train.images, None)]):
            for index in self.stages:
                self._fitted(config, index)

    def _score(self, config: Config, index: int) -> Record:
        return score(self._fitted(config, index), self._stream.seen(index, config.interim_share))

    def _fitted(self, config: Config, index: int) -> HiDe:
        method = self._method(config, self.statistics(config), index)
        for part, other in _OTHER.items():
            key = part, config.replace(**other).key(), index
            method.scorers[part] = self._once(key, lambda part=part: method.fitted(part))  # type: ignore[misc]
        return method

    def statistics(self, config: Config) -> State:
        def build() -> State:
            method = self._method(config, self.statistics(self.run.config), self.stages[-1])
            method.kept = {k: v for k, v in method.kept.items() if k.startswith(LEARNED)}
            for index in self.stages:
                method.remember(self._stream.task(index))
            return method.kept

        return self._once(("statistics", config.statistics), build)

    def _method(self, config: Config, kept: State, index: int) -> HiDe:
        model = self._model
        return type(model)(config, model.bank, kept, model.task_sizes[: index + 1])

    def _once(self, key: tuple[Any, ...], compute: Callable[[], T]) -> T:
        if key not in self._kept:
            progress.advance("readout", 0)  # A chance to cancel.
            self._kept[key] = compute()
        return self._kept[key]
