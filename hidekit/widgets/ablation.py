"""The ablation panel: switch parts of HiDe-Prompt on and off."""

import html
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import ipywidgets as ui

from hidekit import config as presets
from hidekit import metrics, progress
from hidekit.config import Config, configure
from hidekit.errors import HidekitError
from hidekit.figures.accuracy import overview
from hidekit.figures.names import MODULES
from hidekit.runs import store
from hidekit.runs.estimate import estimate_seconds, in_words
from hidekit.runs.readouts import Readouts
from hidekit.runs.run import Run, load
from hidekit.widgets.base import Choices, View, button, drawn, menu, row, run_code, toggle
from hidekit.widgets.training import TrainingPanel

_ABLATED = ("hide", "naive")
_SWITCHES = {"tii": ("router", "keys"), "tap": ("head", "trained")}  # Its menu, and "off" there.
_ROUTERS = {"learned keys": "keys", "TII": "tii", "closed form": "lda", "true task": "true"}
_HEADS = {"as trained": "trained", "per task": "per-task", "TAP": "tap", "closed form": "lda"}


class AblationPanel(TrainingPanel):
    """Starts from `run`, which is also the pinned setting that differences are measured from."""

    def __init__(self, run: Run) -> None:
        if run.config.method not in _ABLATED:
            raise HidekitError(
                f"The ablation panel needs HiDe-Prompt's parts, and {run.config.method} has none; "
                f"choose from: {', '.join(_ABLATED)}."
            )
        config = self._start = run.config
        self._pinned = run.record
        self._readouts = {config.training_key(): Readouts(run)}
        weight = config.cr_weight or configure(config.scale).cr_weight
        backbones = dict.fromkeys([config.backbone, "dinov2-small", "sup-21k"])
        controls = {
            "ensemble": toggle("Ensemble", config.ensemble != "none"),
            "tii": toggle("TII", config.router == "tii"),
            "tap": toggle("TAP", config.head == "tap"),
            "cr": toggle("CR", config.cr_weight > 0),
            "cr_weight": menu("λ", sorted({0.001, 0.01, 0.1, weight}), weight),
            "router": menu("Router", _ROUTERS, config.router),
            "head": menu("Head", _HEADS, config.head),
            "statistics": menu("Statistics", get_args(presets.Statistics), config.statistics),
            "module": menu("Module", {name: key for key, name in MODULES.items()}, config.module),
            "backbone": menu("Backbone", list(backbones), config.backbone),
            "seed": menu("Seed", sorted({*range(5), config.seed}), config.seed),
        }
        self._pin = button("Pin this setting", self.pin)
        self._hint = ui.Label()
        c = list(controls.values())
        rows = [row(*c[:5], self._pin, self._hint), row(*c[5:])]
        super().__init__("ablation", controls, rows, run.folder.parent)

    @property
    def record(self) -> store.Record | None:
        """The current setting's record, or None while it needs training."""
        self.wait()
        config = self._config(self._choices())
        readouts = self._find(config)
        return readouts.record(config) if readouts else None

    def pin(self) -> None:
        """Measure differences from the current setting."""
        self._pinned = self.record or self._pinned
        self._changed(None)

    def _choices(self) -> Choices:
        return super()._choices() | {"pinned": Config(**self._pinned["config"]).key()}

    def _link(self, changed: str | None) -> None:
        c = self.controls
        for switch, (choice, off) in _SWITCHES.items():
            if changed == switch:
                c[choice].value = switch if c[switch].value else off
            c[switch].value = c[choice].value == switch
        c["tii"].disabled = c["router"].disabled = self._start.scenario == "task"
        c["cr_weight"].disabled = not c["cr"].value
        used = {c["router"].value, c["head"].value} & {"tii", "tap", "lda"}
        c["statistics"].disabled = not used
        hints = {
            "router": "The task is given.",
            "cr_weight": "λ needs CR.",
            "statistics": "This router and head use no statistics.",
        }
        self._hint.value = " ".join(hint for key, hint in hints.items() if c[key].disabled)

    def _config(self, choices: Choices) -> Config:
        kind = self._start.ensemble if self._start.ensemble != "none" else "mean"
        settings: Choices = self._start.changes() | {
            **{key: choices[key] for key in ("router", "head", "statistics", "backbone", "seed")},
            "module": choices["module"],
            "method": "hide",
            "ensemble": kind if choices["ensemble"] else "none",
            "cr_weight": choices["cr_weight"] if choices["cr"] else 0,
        }
        if choices["backbone"] != self._start.backbone:  # These belong to the first backbone.
            settings = {
                k: v for k, v in settings.items() if k not in ("image_size", "architecture")
            }
        config = configure(**settings)
        unchanged = replace(config, method=self._start.method).key() == self._start.key()
        return self._start if unchanged else config

    def _find(self, config: Config) -> Readouts | None:
        key = config.training_key()
        if key not in self._readouts:
            for folder, record in store.records_in(self._out):
                stored = Config(**record["config"])
                same = record["precision"] == self._pinned["precision"]
                if same and stored.method in _ABLATED and stored.training_key() == key:
                    self._readouts[key] = Readouts(load(folder))
                    break
        return self._readouts.get(key)

    def _views(self, choices: Choices) -> Iterator[View]:
        config, pinned = self._config(choices), self._pinned
        code = f"run = {run_code(config.changes(), self._out)}"
        readouts = self._find(config)
        if readouts is None:
            known = config.backbone == self._start.backbone
            wait = in_words(estimate_seconds(config, features=known))
            download = "" if known else ", plus any download of its weights"
            yield View(f"<b>This setting needs training</b>: {wait} here{download}.", code)
            return
        if not readouts.has(config):
            last = readouts.stage(config, config.tasks - 1)["accuracy"]
            early = {"faa": metrics.faa([last] * len(last))}
            yield View(_summary(early, pinned, "Filling in the curve…"), code, self._view.png)
            with progress.job(0):
                readouts.record(config)
        record, reference = readouts.record(config), Config(**pinned["config"])
        if reference.key() == config.key():
            summary = _summary(record, None, "This is the pinned setting.")
            yield drawn(summary, f"{code}\nrun.plot()", lambda: overview(record))
        else:
            code += f"\npinned = {run_code(reference.changes(), self._out)}\nrun.plot(pinned)"
            note = f"In brackets: the difference from {_difference(reference, config)} (pinned)."
            yield drawn(_summary(record, pinned, note), code, lambda: overview(record, pinned))
        with progress.job(0):
            readouts.prepare()

    def _display(self, view: View) -> None:
        super()._display(view)
        config = self._config(self._wanted)
        self._pin.disabled = view.draw is None or config.key() == self._wanted["pinned"]
        self._picture.layout.opacity = None if view.draw else "0.25"

    def _is_trained(self, choices: Choices) -> bool:
        return self._config(choices).training_key() in self._readouts

    def _add(self, run: Run) -> None:
        self._readouts[run.config.training_key()] = Readouts(run)


def _difference(pinned: Config, config: Config) -> str:
    keys = [key for key in presets.KEYS if getattr(pinned, key) != getattr(config, key)]
    return ", ".join(f"{key}={getattr(pinned, key)}" for key in keys)


def _summary(record: store.Record, pinned: store.Record | None, note: str) -> str:
    cells = []
    for metric in ("faa", "caa", "ffm"):
        value = f"{record[metric]:.2f}" if metric in record else "…"
        change = f" ({record[metric] - pinned[metric]:+.2f})" if pinned and metric in record else ""
        cells.append(f'{metric.upper()} <b class="hidekit-{metric}">{value}</b>{change}')
    numbers = " &emsp; ".join(cells)
    return f'<span style="font-size:1.25em">{numbers}</span><br>{html.escape(note)}'
