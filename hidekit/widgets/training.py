"""A widget whose controls may ask for a run that does not exist yet."""

import html
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import ipywidgets as ui

from hidekit.backbone.weights import find_weights
from hidekit.core import downloads, progress
from hidekit.core.errors import Absent, HidekitError
from hidekit.data.division import load_stream
from hidekit.runs.config import Config
from hidekit.runs.records import SHIPPED, Record, source_of, title
from hidekit.runs.run import Run, start
from hidekit.runs.shelf import in_words
from hidekit.study import NotRecorded, Study
from hidekit.study.library import Library, call_for
from hidekit.widgets.base import Cancelled, Choices, Panel, View, error_text, in_background
from hidekit.widgets.controls import button, sentence, show

_NEEDS_TRAINING = "<b>This setting needs training</b>"


class Source:
    """A widget's first run, or a study's run with `settings`; and where it finds others.

    A widget that starts from the user's run shows no shipped record beside it.
    """

    def __init__(self, origin: Run | Study, **settings: Any) -> None:
        self.made: dict[str, Run] = {}  # A run of a user's class cannot be found again on disk.
        if isinstance(origin, Study):
            self.config = origin.configure(**settings)
            self.out, self._fresh = origin.out, origin.fresh
        elif isinstance(origin, Run):
            self.config, self.out = origin.config, origin.folder.parent
            self._fresh = source_of(origin.record) != SHIPPED
            if self._fresh:
                self.made[self.config.key()] = origin
        else:
            raise HidekitError(f"A widget takes a run or a Study, not {type(origin).__name__}.")

    def library(self) -> Library:
        return Library(self.out, self._fresh)

    def find(self, config: Config) -> Run | None:
        return self.made.get(config.key()) or self.library().get(config)


class TrainingPanel(Panel):
    """A subclass gives `_recorded_views`. Where those lack a run, this offers Train and Cancel."""

    def __init__(
        self,
        name: str,
        controls: dict[str, ui.ValueWidget],
        rows: Sequence[ui.Widget],
        source: Source,
    ) -> None:
        self._source = source
        self._train, self._cancel = button("Train", self.train), button("Cancel", self.cancel)
        self._bar, self._status = ui.FloatProgress(max=1), sentence()
        self._stop, self._training = threading.Event(), threading.Thread()
        self._job: Choices = {}  # The controls' values when Train was last pressed.
        self._news, self._busy = "", False
        super().__init__(name, controls, rows, (self._train, self._cancel, self._bar, self._status))

    def train(self) -> threading.Thread:
        """Train the current setting in a thread, which is returned. The controls stay alive."""
        if not self._training.is_alive():
            self._stop.clear()
            config, self._job = self._config(self._choices()), Panel._choices(self)
            work = self._run_training if in_background() else lambda config: None
            self._training = threading.Thread(target=work, args=[config], daemon=True)
            self._training.start()
            if not in_background():
                self._run_training(config)
        return self._training

    def cancel(self) -> None:
        """Stop a training or a download. Finished tasks are kept, and Train goes on from there."""
        self._stop.set()

    def _config(self, choices: Choices) -> Config:
        """The run that `choices` ask for."""
        return self._source.config

    def _recorded_views(self, config: Config, choices: Choices) -> Iterator[View]:
        """As `_views`. Without a run it yields nothing, or raises `NotRecorded`."""
        raise NotImplementedError

    def _views(self, choices: Choices) -> Iterator[View]:
        config, view = self._config(choices), None
        with suppress(NotRecorded):
            for view in self._recorded_views(config, choices):
                yield view
        if view is None:
            yield self._untrained(config)

    def _untrained(self, config: Config) -> View:
        cost = in_words(self._source.library().seconds(config)) + " here"
        if absent := _downloads(config):
            cost += f", after downloading {' and '.join(absent)}"
        summary = f"{_NEEDS_TRAINING}: {html.escape(cost)}."
        if self._source.find(config):
            summary += " This view needs the run's model, and hidekit comes only with its results."
        code = f"import hidekit\nshown = {call_for(config, self._source.out)}  # This trains."
        return View(summary, code)

    def _display(self, view: View) -> None:
        super()._display(view)
        show(self._train, view.summary.startswith(_NEEDS_TRAINING))
        self._tell(self._news)

    def _tell(self, news: str) -> None:
        """A training under way names its setting. Its outcome shows only beside that setting."""
        self._news = news
        others = [f"{k}={v}" for k, v in self._job.items() if v != self.controls[k].value]
        if others and self._busy:
            news = f"Training another setting ({', '.join(others)}): {news}"
        elif others:
            news = ""
        self._status.value = html.escape(news)
        show(self._status, bool(news))
        self._train.disabled = self._busy
        show(self._cancel, self._busy)
        show(self._bar, self._busy)

    def _run_training(self, config: Config) -> None:
        started = monotonic()

        def listen(stage: str, done: float) -> None:
            nonlocal started
            if self._stop.is_set():
                raise Cancelled
            if not done:  # A download, and then the run, each count from nothing.
                started = monotonic()
            if done > 0.02:
                stage += f", {in_words((monotonic() - started) * (1 - done) / done)} left"
            self._bar.value = round(done, 2)
            self._tell(stage)

        self._busy, self._bar.value, outcome = True, 0, ""
        self._tell("Loading the data and the backbone…")
        try:
            with progress.listening(listen):
                self._source.made[config.key()] = start(config, self._source.out)
            self._seen.clear()  # The new run takes the place of a shipped record.
        except (Cancelled, KeyboardInterrupt):
            outcome = "Training stopped. Its finished tasks are kept."
        except Exception as error:  # In a thread it would vanish.
            outcome = error_text(error)
        self._busy, self._news = False, outcome
        self._changed(None)


def scores(record: Record, reference: Record | None, names: Mapping[str, str], *notes: str) -> str:
    """HTML of a record's named metrics, each with its change from `reference`, above `notes`."""
    cells = []
    for metric, name in names.items():
        value = f"{record[metric]:.2f}" if metric in record else "…"
        cell = f'{name} <b class="hidekit-{metric}">{value}</b>'
        if reference and metric in record:
            cell += f" ({record[metric] - reference[metric]:+.2f})"
        cells.append(cell)
    numbers = f'<span style="font-size:1.25em">{" &emsp; ".join(cells)}</span>'
    if source_of(record) == SHIPPED:
        numbers += " &emsp; From a record that came with hidekit."
    return "<br>".join([numbers, *(html.escape(note) for note in notes if note)])


def _downloads(config: Config) -> list[str]:
    """The data and the weights that this run needs and this machine lacks."""
    needs = {
        f"the images of {title(config.data)}": lambda: load_stream(config),
        f"the weights of {title(config.backbone)}": lambda: find_weights(config.backbone),
    }
    absent = []
    for name, look_for in needs.items():
        try:
            with downloads.forbidden():
                look_for()
        except Absent:
            absent.append(name)
    return absent
