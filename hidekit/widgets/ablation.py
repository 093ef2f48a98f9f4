"""The ablation panel: switch parts of HiDe-Prompt on and off."""

import html
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import get_args

import ipywidgets as ui

from hidekit.backbone.modules import TITLES
from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.figures.accuracy import overview
from hidekit.methods import METHODS, methods_with
from hidekit.runs import metrics
from hidekit.runs.config import KEYS, PATHS, Config, configure
from hidekit.runs.readouts import Readouts
from hidekit.runs.records import SHIPPED, Record, config_of, source_of
from hidekit.runs.run import Run
from hidekit.widgets.base import Choices, View, button, drawn, menu, row, run_code, toggle
from hidekit.widgets.training import TrainingPanel

_SWITCHES = {"tii": ("router", "keys"), "tap": ("head", "trained")}  # Its menu, and "off" there.
_CHEAP = 1000  # Steps of TII or TAP.
_PARTS = ("ensemble", "cr_weight", "router", "head")
_ROUTERS = {"learned keys": "keys", "TII": "tii", "closed form": "lda", "true task": "true"}
_HEADS = {"as trained": "trained", "per task": "per-task", "TAP": "tap", "closed form": "lda"}


class AblationPanel(TrainingPanel):
    """Starts from `run`, which is also the pinned setting that differences are measured from."""

    def __init__(self, run: Run) -> None:
        if "ablations" not in run.config.method_class.capabilities:
            raise HidekitError(
                f"The ablation panel needs HiDe-Prompt's parts, and {run.config.method} has none; "
                f"choose from: {', '.join(methods_with('ablations'))}, or a subclass of HiDe."
            )
        config = self._start = run.config
        self._pinned = run.record
        own = source_of(run.record) != SHIPPED
        self._readouts = {config.training_key(): Readouts(run)} if own else {}
        kinds = config.method_class.declared_settings()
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
            "statistics": menu("Statistics", get_args(kinds["statistics"].kind), config.statistics),
            "module": menu("Module", {name: key for key, name in TITLES.items()}, config.module),
            "backbone": menu("Backbone", list(backbones), config.backbone),
            "seed": menu("Seed", sorted({*range(5), config.seed}), config.seed),
        }
        self._pin = button("Pin this setting", self.pin)
        self._hint = ui.Label()
        c = list(controls.values())
        rows = [row(*c[:5], self._pin, self._hint), row(*c[5:])]
        super().__init__("ablation", controls, rows, run.folder.parent, fresh=own)

    @property
    def record(self) -> Record | None:
        """The current setting's record, or None while it needs training."""
        self.wait()
        return self._record(self._config(self._choices()))

    def pin(self) -> None:
        """Measure differences from the current setting."""
        self._pinned = self.record or self._pinned
        self._changed(None)

    def _choices(self) -> Choices:
        return super()._choices() | {"pinned": config_of(self._pinned).key()}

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
            "method": Config.method if self._start.method in METHODS else self._start.method,
            "ensemble": kind if choices["ensemble"] else "none",
            "cr_weight": choices["cr_weight"] if choices["cr"] else 0,
        }
        if choices["backbone"] != self._start.backbone:  # These belong to the first backbone.
            settings = {
                k: v for k, v in settings.items() if k not in ("image_size", "architecture")
            }
        config = configure(**settings)
        for method in methods_with("ablations") if config.method in METHODS else ():
            usual = configure(
                **{k: v for k, v in settings.items() if k not in _PARTS} | {"method": method}
            )
            if replace(config, method=method).key() == usual.key():  # Such as naive, with all off.
                return usual
        return config

    def _find(self, config: Config) -> Readouts | None:
        """Any stored run with this training. With every part off, that may be one of `naive`."""
        if (key := config.training_key()) not in self._readouts:
            library = self._library()
            for method in (
                methods_with("ablations") if config.method in METHODS else [config.method]
            ):
                if found := library.find_training(replace(config, method=method)):
                    stored = Run(*found).config
                    here = {name: getattr(config, name) for name in PATHS}
                    record = found[1] | {"config": asdict(replace(stored, **here))}
                    self._readouts[key] = Readouts(Run(found[0], record))
                    break
        return self._readouts.get(key)

    def _record(self, config: Config) -> Record | None:
        if readouts := self._find(config):
            with progress.job(0):
                return readouts.record(config)
        run = self._library().get(config)
        return run.record if run else None

    def _views(self, choices: Choices) -> Iterator[View]:
        config, pinned = self._config(choices), self._pinned
        if (readouts := self._find(config)) and not readouts.has(config):
            with progress.job(0):
                last = readouts.stage(config, config.tasks - 1)["accuracy"]
            early = {"faa": metrics.faa([last] * len(last))}
            yield View(_summary(early, pinned, "Filling in the curve…"), "", self._view.png)
        if (record := self._record(config)) is None:
            yield self._untrained(config)
            return
        code = f"shown = {run_code(config, self._out)}\nprint(shown.faa, shown.caa, shown.ffm)"
        whose = "From a shipped record. " * (source_of(record) == SHIPPED)
        if (reference := config_of(pinned)).key() == config.key():
            summary = _summary(record, None, f"{whose}This is the pinned setting.")
            yield drawn(summary, f"{code}\nshown.plot()", lambda: overview(record))
        else:
            code += f"\nshown.plot({run_code(reference, self._out)})"
            note = f"{whose}In brackets: the change from {_difference(reference, config)} (pinned)."
            yield drawn(_summary(record, pinned, note), code, lambda: overview(record, pinned))

    def _prepare(self, choices: Choices) -> None:
        """Only TII and TAP are slow to fit. A `paper` run's would hold the device for minutes."""
        config = self._config(choices)
        if config.align_steps <= _CHEAP and (readouts := self._find(config)):
            for kind in dict.fromkeys([config.statistics, *self.controls["statistics"].options]):
                readouts.prepare(self._config(choices | {"statistics": kind}))

    def _display(self, view: View) -> None:
        super()._display(view)
        self._pin.disabled = (
            not view.draw or self._config(self._wanted).key() == self._wanted["pinned"]
        )


def _difference(pinned: Config, config: Config) -> str:
    keys = [key for key in KEYS if getattr(pinned, key) != getattr(config, key)]
    return ", ".join(f"{key}={getattr(pinned, key)}" for key in keys)


def _summary(record: Record, pinned: Record | None, note: str) -> str:
    cells = []
    for metric in ("faa", "caa", "ffm"):
        value = f"{record[metric]:.2f}" if metric in record else "…"
        change = f" ({record[metric] - pinned[metric]:+.2f})" if pinned and metric in record else ""
        cells.append(f'{metric.upper()} <b class="hidekit-{metric}">{value}</b>{change}')
    numbers = " &emsp; ".join(cells)
    return f'<span style="font-size:1.25em">{numbers}</span><br>{html.escape(note)}'
