"""A widget whose controls may ask for a run that does not exist yet."""

import threading
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

import ipywidgets as ui

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.runs.config import Config
from hidekit.runs.run import start
from hidekit.runs.shelf import in_words
from hidekit.study.library import Library
from hidekit.widgets.base import (
    Cancelled,
    Choices,
    Panel,
    View,
    button,
    in_background,
    run_code,
    show,
)

_NEEDS_TRAINING = "<b>This setting needs training</b>"


class TrainingPanel(Panel):
    """Offers Train and Cancel beside an `_untrained` view. `fresh` ignores shipped records."""

    def __init__(
        self,
        name: str,
        controls: dict[str, ui.ValueWidget],
        rows: Sequence[ui.Widget],
        out: Path,
        fresh: bool,
    ) -> None:
        self._out, self._fresh = out, fresh
        self._train, self._cancel = button("Train", self.train), button("Cancel", self.cancel)
        self._bar, self._status = ui.FloatProgress(max=1), ui.Label()
        self._stop, self._training = threading.Event(), threading.Thread()
        self._job: Choices = {}  # The setting that `_news` is of.
        self._news, self._busy = "", False
        super().__init__(name, controls, rows, (self._train, self._cancel, self._bar, self._status))

    def train(self) -> threading.Thread:
        """Train the current setting in a thread, which is returned. The controls stay alive."""
        if not self._training.is_alive():
            self._stop.clear()
            config, self._job = self._config(self._choices()), Panel._choices(self)
            work = self._run if in_background() else lambda config: None
            self._training = threading.Thread(target=work, args=[config], daemon=True)
            self._training.start()
            if not in_background():
                self._run(config)
        return self._training

    def cancel(self) -> None:
        """Stop a training or a download. Finished tasks are kept, and Train goes on from there."""
        self._stop.set()

    def _config(self, choices: Choices) -> Config:
        raise NotImplementedError

    def _library(self) -> Library:
        return Library(self._out, self._fresh)

    def _untrained(self, config: Config) -> View:
        library = self._library()
        wait = in_words(library.seconds(config))
        download = (
            "" if library.job(config) else f", after downloading {config.backbone} or {config.data}"
        )
        return View(
            f"{_NEEDS_TRAINING}: {wait} here{download}.", f"shown = {run_code(config, self._out)}"
        )

    def _display(self, view: View) -> None:
        super()._display(view)
        show(self._train, view.summary.startswith(_NEEDS_TRAINING))
        self._tell(self._news)

    def _tell(self, news: str) -> None:
        """A training under way says whose it is. Its end shows beside its own setting only."""
        others = [f"{k}={v}" for k, v in self._job.items() if v != self.controls[k].value]
        self._news, whose = news, f"Training another setting ({', '.join(others)}): " * bool(others)
        self._status.value = whose + news if self._busy or not others else ""
        self._train.disabled = self._busy
        show(self._cancel, self._busy)
        show(self._bar, self._busy)

    def _run(self, config: Config) -> None:
        since: list[float] = []

        def listen(stage: str, done: float) -> None:
            if self._stop.is_set():
                raise Cancelled
            if not done or not since:  # A download, and then the run, each count from nothing.
                since[:] = [monotonic()]
            left = (monotonic() - since[0]) * (1 - done) / done if done > 0.02 else None
            self._bar.value = round(done, 2)
            self._tell(stage + (f", {in_words(left)} left" if left else ""))

        self._busy, self._bar.value, outcome = True, 0, ""
        self._tell("Loading the data and the backbone…")
        try:
            with progress.listening(listen):
                start(config, self._out)
        except (Cancelled, KeyboardInterrupt):
            outcome = "Training stopped. Its finished tasks are kept."
        except Exception as error:  # In a thread it would vanish.
            outcome = f"{type(error).__name__}: " * (not isinstance(error, HidekitError)) + str(
                error
            )
        self._busy, self._news = False, outcome
        self._changed(None)
