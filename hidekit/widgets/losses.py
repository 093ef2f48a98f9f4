"""The loss panel: switch APG's generator and losses on and off."""

import html
from collections.abc import Iterator
from contextlib import suppress

import ipywidgets as ui

from hidekit.config import Config, configure
from hidekit.errors import HidekitError
from hidekit.figures.accuracy import overview
from hidekit.figures.names import LOSSES
from hidekit.runs import store
from hidekit.runs.estimate import estimate_seconds, in_words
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
            self._start = configure(source.scale, **{**source._settings, **swept(source._grid)})
            out, records = source._out, source.records("table-a5")
        elif source.config.method == "apg":
            self._start, out = source.config, source.folder.parent
            stored = (record for _, record in store.records_in(out))
            records = [r for r in stored if r["precision"] == source.record["precision"]]
        else:
            raise HidekitError(f"The loss panel needs a run of apg, not of {source.config.method}.")
        self._records = {Config(**record["config"]).key(): record for record in records}
        controls = {"generator": toggle("Generator", self._start.generated_prompts > 0)}
        controls |= {
            key: toggle(name, key in self._start.apg_losses) for key, name in LOSSES.items()
        }
        self._hint = ui.Label()
        super().__init__("losses", controls, [row(*controls.values(), self._hint)], out)

    @property
    def record(self) -> store.Record | None:
        """The current setting's record, or None while it needs training."""
        return self._records.get(self._config(self._choices()).key())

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

    def _is_trained(self, choices: Choices) -> bool:
        with suppress(HidekitError):  # With every loss off there is nothing to train.
            return self._config(choices).key() in self._records
        return True

    def _add(self, run: Run) -> None:
        self._records[run.config.key()] = run.record

    def _views(self, choices: Choices) -> Iterator[View]:
        config = self._config(choices)
        code = f"run = {run_code(config.changes(), self._out)}"
        if (record := self._records.get(config.key())) is None:
            wait = in_words(estimate_seconds(config))
            yield View(f"<b>This setting needs training</b>: {wait} here.", code)
            return
        first = None if config.key() == self._start.key() else self._records.get(self._start.key())
        numbers = " &emsp; ".join(
            f"{name} <b>{record[key]:.2f}</b>"
            + (f" ({record[key] - first[key]:+.2f})" if first else "")
            for key, name in _SHOWN.items()
        )
        note = "APG's metrics, not FAA." + " In brackets: the change from the start." * bool(first)
        if first:
            code += f"\npinned = {run_code(self._start.changes(), self._out)}"
        code += "\nrun.plot(pinned)" if first else "\nrun.plot()"
        summary = f'<span style="font-size:1.25em">{numbers}</span><br>{html.escape(note)}'
        yield drawn(summary, code, lambda: overview(record, first))
