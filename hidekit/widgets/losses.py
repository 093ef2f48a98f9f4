"""The loss panel: switch APG's generator and losses on and off."""

import html
from collections.abc import Iterator

import ipywidgets as ui

from hidekit.core.errors import HidekitError
from hidekit.figures.accuracy import overview
from hidekit.methods.apg.method import LOSSES
from hidekit.runs.config import Config, configure
from hidekit.runs.records import SHIPPED, Record, source_of
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.study.apg import swept
from hidekit.widgets.base import Choices, View, drawn, row, run_code, toggle
from hidekit.widgets.training import TrainingPanel

_SHOWN = {"average_accuracy": "Average over stages", "last_accuracy": "Last stage"}


class LossPanel(TrainingPanel):
    """Starts from a run of `apg`, or from the one in a study's Table A5, whose records it uses."""

    def __init__(self, source: Run | Study) -> None:
        if isinstance(source, Study):
            self._start = configure(source.scale, **source._settings | swept(source))
            out, fresh = source._out, source._fresh
        elif "generator" in source.config.method_class.capabilities:
            self._start, out = source.config, source.folder.parent
            fresh = source_of(source.record) != SHIPPED
        else:
            raise HidekitError(f"The loss panel needs a run of apg, not of {source.config.method}.")
        controls = {"generator": toggle("Generator", self._start.generated_prompts > 0)}
        controls |= {
            key: toggle(name, getattr(self._start, f"{key}_weight") > 0)
            for key, name in LOSSES.items()
        }
        self._hint = ui.Label()
        super().__init__("losses", controls, [row(*controls.values(), self._hint)], out, fresh)

    @property
    def record(self) -> Record | None:
        """The current setting's record, or None while it needs training."""
        return self._record(self._config(self._choices()))

    def _link(self, changed: str | None) -> None:
        generating = self.controls["generator"].value
        for key in ("cona", "attn", "tri"):
            self.controls[key].disabled = not generating
        self._hint.value = "" if generating else "The last three train the generator."

    def _config(self, choices: Choices) -> Config:
        start, settings = self._start, self._start.changes()
        settings["generated_prompts"] = (start.generated_prompts or 1) * choices["generator"]
        for key in LOSSES:
            settings[f"{key}_weight"] = (getattr(start, f"{key}_weight") or 1) * choices[key]
        return configure(**settings)

    def _record(self, config: Config) -> Record | None:
        run = self._library().get(config)
        return run.record if run else None

    def _views(self, choices: Choices) -> Iterator[View]:
        if (record := self._record(config := self._config(choices))) is None:
            yield self._untrained(config)
            return
        first = None if config.key() == self._start.key() else self._record(self._start)
        numbers = " &emsp; ".join(
            f"{name} <b>{record[key]:.2f}</b>"
            + (f" ({record[key] - first[key]:+.2f})" if first else "")
            for key, name in _SHOWN.items()
        )
        note = (
            "From a shipped record. " * (source_of(record) == SHIPPED) + "APG's metrics, not FAA."
        )
        note += " In brackets: the change from the start." * bool(first)
        code = (
            f"shown = {run_code(config, self._out)}\n"
            f"print({', '.join(f'shown.record[{key!r}]' for key in _SHOWN)})\n"
            f"shown.plot({run_code(self._start, self._out) if first else ''})"
        )
        summary = f'<span style="font-size:1.25em">{numbers}</span><br>{html.escape(note)}'
        yield drawn(summary, code, lambda: overview(record, first))
