"""A widget whose controls may ask for a run that does not exist yet."""

import threading
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

import ipywidgets as ui

from hidekit import progress
from hidekit.config import Config
from hidekit.runs.estimate import in_words
from hidekit.runs.run import Run
from hidekit.runs.run import run as start
from hidekit.widgets.base import Cancelled, Choices, Panel, View, button, show


class TrainingPanel(Panel):
    """Offers Train and Cancel wherever `_is_trained` says no."""

    def __init__(
        self, name: str, controls: dict[str, ui.ValueWidget], rows: Sequence[ui.Widget], out: Path
    ) -> None:
        self._out = out
        self._train, self._cancel = button("Train", self.train), button("Cancel", self.cancel)
        self._bar, self._status = ui.FloatProgress(max=1), ui.Label()
        self._stop, self._training = threading.Event(), threading.Thread()
        actions = self._train, self._cancel, self._bar, self._status
        for part in actions:
            show(part, False)
        super().__init__(name, controls, rows, actions)

    def train(self) -> threading.Thread:
        """Train the current setting in a thread, which is returned. The controls stay alive."""
        if not self._training.is_alive():
            self._stop.clear()
            config = self._config(self._choices())
            self._training = threading.Thread(target=self._run, args=[config], daemon=True)
            self._training.start()
        return self._training

    def cancel(self) -> None:
        """Stop training. Its finished tasks are kept, and Train goes on from there."""
        self._stop.set()

    def _config(self, choices: Choices) -> Config:
        raise NotImplementedError

    def _is_trained(self, choices: Choices) -> bool:
        raise NotImplementedError

    def _add(self, run: Run) -> None:
        """Take in a run that Train has finished."""
        raise NotImplementedError

    def _display(self, view: View) -> None:
        super()._display(view)
        show(self._train, not self._is_trained(self._wanted))

    def _run(self, config: Config) -> None:
        started = monotonic()

        def listen(stage: str, done: float) -> None:
            if self._stop.is_set():
                raise Cancelled
            left = (monotonic() - started) * (1 - done) / done if done > 0.02 else None
            self._bar.value = round(done, 2)
            self._status.value = stage + (f", {in_words(left)} left" if left else "")

        self._switch_to_training(True, "Loading the data and the backbone…")
        outcome = "Training stopped. Its finished tasks are kept."
        with self._reporting(), progress.listening(listen):
            self._add(start(**config.changes(), out=self._out))
            outcome = ""
            self._changed(None)
        self._switch_to_training(False, outcome)

    def _switch_to_training(self, training: bool, status: str) -> None:
        self._train.disabled, self._bar.value, self._status.value = training, 0, status
        show(self._cancel, training)
        show(self._bar, training)
        show(self._status, bool(status))
