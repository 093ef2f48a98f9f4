"""The ablation panel: switch parts of HiDe-Prompt on and off."""

from collections.abc import Iterator

from hidekit.backbone.modules import TITLES
from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.figures.accuracy import overview
from hidekit.figures.names import full_name
from hidekit.methods import METHODS, methods_with
from hidekit.methods.hide.method import HiDe
from hidekit.runs import metrics
from hidekit.runs.config import PATHS, Config, configure
from hidekit.runs.readouts import Readouts
from hidekit.runs.records import Record, config_of, method_title, title
from hidekit.runs.run import Run
from hidekit.study import Study, published
from hidekit.widgets.base import Choices, View, drawn
from hidekit.widgets.controls import button, menu, row, sentence, toggle
from hidekit.widgets.snippets import opening
from hidekit.widgets.training import Source, TrainingPanel, scores

_TOGGLES = ("ensemble", "tii", "tap", "cr")
_MENUS_OF_TOGGLES = {"tii": ("router", "keys"), "tap": ("head", "trained")}  # And "off" there.
_ROUTERS = {"learned keys": "keys", "TII": "tii", "closed form": "lda", "true task": "true"}
_HEADS = {"as trained": "trained", "per task": "per-task", "TAP": "tap", "closed form": "lda"}
_METRICS = {"faa": "FAA", "caa": "CAA", "ffm": "FFM"}
_CHEAP = 1000  # Steps of TII or TAP.


class AblationPanel(TrainingPanel):
    """Starts from a run, or from a study's HiDe-Prompt.

    Changes are measured from that setting on the chosen backbone, until another is pinned.
    """

    def __init__(self, run: Run | Study) -> None:
        source = Source(run, method="hide")
        config = source.config
        if not issubclass(config.method_class, HiDe):
            raise HidekitError(
                f"The ablation panel needs HiDe-Prompt's parts, and {config.method} has none; "
                f"choose from: {', '.join(methods_with(HiDe))}, or a subclass of HiDe."
            )
        self._pinned: Choices | None = None
        self._readouts: dict[str, Readouts] = {}
        weight = config.cr_weight or configure(config.scale).cr_weight
        statistics = config.method_class.declared_settings()["statistics"].choices
        backbones = dict.fromkeys([config.backbone, "sup-21k", "dino-1k", "dinov2-small"])
        controls = {
            "backbone": menu("Backbone", [(title(b), b) for b in backbones], config.backbone),
            "ensemble": toggle("Ensemble", config.ensemble != "none"),
            "tii": toggle("TII", config.router == "tii"),
            "tap": toggle("TAP", config.head == "tap"),
            "cr": toggle("CR", config.cr_weight > 0),
            "cr_weight": menu("λ", sorted({0.001, 0.01, 0.1, weight}), weight),
            "router": menu("Router", _ROUTERS, config.router),
            "head": menu("Head", _HEADS, config.head),
            "statistics": menu("Statistics", statistics, config.statistics),
            "module": menu("Module", {name: key for key, name in TITLES.items()}, config.module),
            "seed": menu("Seed", sorted({*range(5), config.seed}), config.seed),
        }
        self._first = {key: control.value for key, control in controls.items()}
        self._pin, self._hint = button("Pin this setting", self.pin), sentence()
        parts = list(controls.values())
        rows = [row(*parts[:6], self._pin, self._hint), row(*parts[6:])]
        super().__init__("ablation", controls, rows, source)

    @property
    def record(self) -> Record | None:
        """The current setting's record, or None while it needs training."""
        self.wait()
        return self._record(self._config(self._choices()))

    def pin(self) -> None:
        """Measure changes from the current setting."""
        if self.record:
            self._pinned = super()._choices()
        self._changed(None)

    def _choices(self) -> Choices:
        choices = super()._choices()
        return choices | {"pinned": self._pinned or self._first | {"backbone": choices["backbone"]}}

    def _link(self, changed: str | None) -> None:
        c = self.controls
        for switch, (choice, off) in _MENUS_OF_TOGGLES.items():
            if changed == switch:
                c[choice].value = switch if c[switch].value else off
            c[switch].value = c[choice].value == switch
        c["tii"].disabled = c["router"].disabled = self._source.config.scenario == "task"
        c["cr_weight"].disabled = not c["cr"].value
        c["statistics"].disabled = not _uses_statistics(c["router"].value, c["head"].value)
        hints = {
            "router": "The task is given.",
            "cr_weight": "λ needs CR.",
            "statistics": "This router and head use no statistics.",
        }
        self._hint.value = " ".join(hint for key, hint in hints.items() if c[key].disabled)

    def _config(self, choices: Choices) -> Config:
        first = self._source.config
        if all(choices[key] == value for key, value in self._first.items()):
            return first
        ensemble = "mean" if first.ensemble == "none" else first.ensemble
        keys = "backbone", "module", "seed", "router", "head", "statistics"
        chosen = {key: choices[key] for key in keys}
        chosen["ensemble"] = ensemble if choices["ensemble"] else "none"
        chosen["cr_weight"] = choices["cr_weight"] if choices["cr"] else 0
        if not _uses_statistics(choices["router"], choices["head"]):
            chosen["statistics"] = first.statistics

        settings = {key: value for key, value in first.changes().items() if key not in chosen}
        if first.method in METHODS:
            settings["method"] = "hide" if any(choices[key] for key in _TOGGLES) else "naive"
        if choices["backbone"] != first.backbone:  # These belong to the first backbone.
            settings.pop("image_size", None)
            settings.pop("architecture", None)
        for key, value in chosen.items():  # A default is not spelt out in the code shown.
            if getattr(configure(**settings), key) != value:
                settings[key] = value
        return configure(**settings)

    def _readouts_of(self, config: Config) -> Readouts | None:
        """Those of the user's run with this training, whatever its router and head."""
        key = config.training_key()
        if key not in self._readouts and (run := self._trained(config)):
            self._readouts[key] = Readouts(run)
        return self._readouts.get(key)

    def _trained(self, config: Config) -> Run | None:
        for run in list(self._source.made.values()):
            if run.config.training_key() == config.training_key():
                return run
        library = self._source.library()
        for alias in _aliases(config):
            if found := library.find_training(alias):
                folder, record = found
                moved = config_of(record).replace(**{key: getattr(config, key) for key in PATHS})
                return Run(folder, record | moved.as_record())
        return None

    def _record(self, config: Config) -> Record | None:
        if readouts := self._readouts_of(config):
            with progress.job(0):
                return readouts.record(config)
        for alias in _aliases(config):
            if run := self._source.find(alias):
                return run.record
        return None

    def _recorded_views(self, config: Config, choices: Choices) -> Iterator[View]:
        reference = self._config(choices["pinned"])
        is_pinned = reference.key() == config.key()
        pinned = None if is_pinned else self._record(reference)
        readouts = self._readouts_of(config)
        if readouts and not readouts.has(config):
            with progress.job(0):
                last = readouts.stage(config, config.tasks - 1)["accuracy"]
            early = {"faa": metrics.faa([last] * len(last))}
            yield View(scores(early, pinned, _METRICS, "Filling in the curve…"), "", self._view.png)
        record = self._record(config)
        if record is None:
            return
        note = "This is the pinned setting." if is_pinned else ""
        if pinned:
            note = f"In brackets: the change from {full_name(reference, [config])} (pinned)."
        code = [
            f"shown = {opening(record)}",
            "print(shown.faa, shown.caa, shown.ffm)",
            f"shown.plot({opening(pinned) if pinned else ''})",
        ]
        summary = scores(record, pinned, _METRICS, note, _in_the_paper(config))
        yield drawn(summary, code, lambda: overview(record, pinned))

    def _prepare(self, choices: Choices) -> None:
        """Only TII and TAP are slow to fit. A `paper` run's would hold the device for minutes."""
        config = self._config(choices)
        if config.align_steps <= _CHEAP and (readouts := self._readouts_of(config)):
            for kind in dict.fromkeys([config.statistics, *self.controls["statistics"].options]):
                readouts.prepare(self._config(choices | {"statistics": kind}))

    def _display(self, view: View) -> None:
        super()._display(view)
        is_pinned = self._wanted["pinned"].items() <= self._wanted.items()
        self._pin.disabled = is_pinned or not view.draw


def _uses_statistics(router: str, head: str) -> bool:
    return router in ("tii", "lda") or head in ("tap", "lda")


def _aliases(config: Config) -> list[Config]:
    """`hide` and `naive` differ only in their defaults, so either may have stored this run."""
    if config.method not in METHODS:
        return [config]
    return [config.replace(method=name) for name in methods_with(HiDe)]


def _in_the_paper(config: Config) -> str:
    """A sentence with the paper's FAA for this setting, data and backbone, if it has one."""
    if config.method not in METHODS or config.scenario != "class":
        return ""
    parts = method_title(config).lower().replace("hide-prompt", "wtp+tii+tap+cr")
    usual_weight = config.cr_weight in (0, 0.1)
    variants = {}  # By the number of the paper's table.
    if config.statistics == "covariance":
        variants["4"] = f"{parts.removesuffix('+cr')} lambda={config.cr_weight:g}"
        if usual_weight:
            variants["3"] = parts
    elif parts == "wtp+tii+tap+cr" and usual_weight:
        variants["7"] = config.statistics
    rows = published().query("metric == 'faa'")
    rows = rows[(rows["benchmark"] == config.data) & (rows["backbone"] == config.backbone)]
    for table, variant in sorted(variants.items()):
        for value in rows.loc[(rows["table"] == table) & (rows["variant"] == variant), "value"]:
            return (
                f"The paper's FAA: {value:.2f} (its Table {table}, with all training images in 10 "
                "tasks, and code in which a prediction depends on the test batch)."
            )
    return ""
