"""The loss panel: switch APG's generator and losses on and off."""

from collections.abc import Iterator

from hidekit.core.errors import HidekitError
from hidekit.figures.accuracy import overview
from hidekit.methods.apg.method import APG, LOSSES
from hidekit.runs.config import Config, configure
from hidekit.runs.records import Record
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.study.apg import swept
from hidekit.widgets.base import Choices, View, drawn
from hidekit.widgets.controls import row, sentence, toggle
from hidekit.widgets.snippets import opening
from hidekit.widgets.training import Source, TrainingPanel, scores

_METRICS = {"average_accuracy": "Average over stages", "last_accuracy": "Last stage"}
_SETTINGS = {"generator": "generated_prompts"} | {loss: f"{loss}_weight" for loss in LOSSES}


class LossPanel(TrainingPanel):
    """Starts from a run of `apg`, or from the one in a study's Table A5."""

    def __init__(self, source: Run | Study) -> None:
        first = Source(source, **swept(source)) if isinstance(source, Study) else Source(source)
        if not issubclass(first.config.method_class, APG):
            raise HidekitError(f"The loss panel needs a run of apg, not of {first.config.method}.")
        controls = {
            key: toggle(name, getattr(first.config, _SETTINGS[key]) > 0)
            for key, name in ({"generator": "Generator"} | LOSSES).items()
        }
        self._hint = sentence()
        super().__init__("losses", controls, [row(*controls.values(), self._hint)], first)

    @property
    def record(self) -> Record | None:
        """The current setting's record, or None while it needs training."""
        run = self._source.find(self._config(self._choices()))
        return run.record if run else None

    def _link(self, changed: str | None) -> None:
        generating = self.controls["generator"].value
        for key in ("cona", "attn", "tri"):
            self.controls[key].disabled = not generating
        self._hint.value = "" if generating else "The last three train the generator."

    def _config(self, choices: Choices) -> Config:
        settings = self._source.config.changes()
        for key, setting in _SETTINGS.items():
            if choices[key] != (getattr(self._source.config, setting) > 0):
                settings[setting] = 1 if choices[key] else 0
        return configure(**settings)

    def _recorded_views(self, config: Config, choices: Choices) -> Iterator[View]:
        run = self._source.find(config)
        if run is None:
            return
        changed = config.key() != self._source.config.key()
        first = self._source.find(self._source.config) if changed else None
        reference = first.record if first else None
        note = "These are APG's metrics, not FAA."
        if first:
            note += " In brackets: the change from the start."
        code = [
            f"shown = {opening(run.record)}",
            "print(shown.record['average_accuracy'], shown.record['last_accuracy'])",
            f"shown.plot({opening(reference) if reference else ''})",
        ]
        summary = scores(run.record, reference, _METRICS, note)
        yield drawn(summary, code, lambda: overview(run.record, reference))
