"""A finished run, and the two ways to get one."""

import html
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hidekit.backbone.bank import Bank
from hidekit.core import progress
from hidekit.core.downloads import Needed
from hidekit.core.errors import Absent, HidekitError, listing
from hidekit.core.files import runs_folder
from hidekit.core.hardware import float32_by_default
from hidekit.data.arrays import as_images
from hidekit.data.checks import describe_copies
from hidekit.data.division import load_stream
from hidekit.data.files import counted
from hidekit.data.sources import is_users_own
from hidekit.data.stream import Stream
from hidekit.methods import fingerprint, method_class, method_name
from hidekit.methods.base import Method, Prediction, without
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.runs import configfile, store
from hidekit.runs.config import Config, absolute, configure, warn_of_unread, with_protocol
from hidekit.runs.continuing import has_backbone, settings_after
from hidekit.runs.engine import BANK, Job
from hidekit.runs.module import Classifier
from hidekit.runs.records import Record, config_of, describe, method_title, task_source, title
from hidekit.runs.scoring import predict
from hidekit.runs.shelf import Shelf, in_words

if TYPE_CHECKING:
    import pandas as pd

Pictures = Any
"""Files, folders, zips, Pillow images, arrays or tensors: one, or several."""
Given = int | Sequence[int] | None
_WORTH_SAYING = 5  # Seconds.


class Run:
    """A finished run: its record, and its model for new images. `run` and `load` return one."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder = folder
        self.record: Record = record | {"run_dir": str(folder)}
        self.config = config_of(record)
        self.faa: float = record["faa"]
        self.caa: float = record["caa"]
        self.ffm: float = record["ffm"]
        self.bwt: float = record["bwt"]
        self.accuracy: list[list[float]] = record["accuracy"]
        self.classes: list[str] = record["classes"]

    def vary(self, **settings: Any) -> "Run":
        """This run with `settings` changed. A change of readout alone trains nothing."""
        changes = self.config.changes()
        if "method" in settings:  # Another class may lack the settings that this one declares.
            known = method_class(method_name(settings["method"])).declared_settings()
            changes = without(changes, *self.config.users_settings.keys() - known)
        config = _configure(changes, settings)
        # Another readout is of this very training, whatever has become of a user's code since.
        in_hand = self.folder if config.key() != self.config.key() else None
        return start(config, self.folder.parent, in_hand)

    def learn(self, data: Any, *, out: str | Path | None = None, **settings: Any) -> "Run":
        """A new run whose model also knows the classes in `data`. This one stays as it is.

        It needs no earlier image, so its accuracies are of the new classes, among all classes.
        """
        inherited = settings_after(self._stored_folder(), self.config, self.record["precision"])
        config = _configure(inherited | {"data": data}, settings)
        return start(config, runs_folder(out or self.folder.parent))

    def logits(
        self, images: Pictures, batch_size: int | None = None, *, task: Given = None
    ) -> Tensor:
        """[N, classes], ordered as `classes`.

        A task-incremental run needs the `task` (from 1) of all the images, or of each.
        """
        return self._predict(images, batch_size, task)[1].logits

    def predict(
        self, images: Pictures, batch_size: int | None = None, *, task: Given = None
    ) -> "pd.DataFrame":
        """Each image's `path`, `label`, inferred `task` (from 1) and softmax `confidence`."""
        import pandas as pd

        names, prediction = self._predict(images, batch_size, task)
        confidence, best = prediction.logits.softmax(1).max(1)
        return pd.DataFrame(
            {
                "path": names,
                "label": [self.classes[label] for label in best.tolist()],
                "task": (prediction.tasks + 1).tolist(),
                "confidence": confidence.tolist(),
            }
        )

    @float32_by_default()
    def features(self, images: Pictures, *, instructed: bool = True, task: Given = None) -> Tensor:
        """What the head reads, as [N, width]; or, not `instructed`, the frozen features."""
        if instructed:
            return self._predict(images, None, task)[1].features
        with (bank := self._predictor._bank).scratch(None):
            return bank.uninstructed(as_images(images))

    @property
    def prompts(self) -> Tensor:
        """One for each task, or for each member of a pool."""
        return self._predictor.learned_prompts().clone()

    @property
    def history(self) -> "pd.DataFrame":
        """The mean `loss` of each `term`, with its weight, by `task`, `phase` and `epoch`."""
        import pandas as pd

        columns = ["task", "phase", "epoch", "term", "loss"]
        return pd.DataFrame(self.record.get("losses", []), columns=columns)

    def write_config(self, file: str | Path) -> None:
        """Write its settings as TOML, from which `hidekit run --config` repeats it."""
        configfile.write(Path(file).expanduser(), self.config, self.record["precision"])

    def module(self) -> torch.nn.Module:
        """The finished model: from pixels [N, 3, H, W], as uint8 or from 0 to 1, to logits."""
        return Classifier(self._predictor, self.classes).eval()

    def plot(self, pinned: "Run | None" = None) -> Any:
        """The accuracy curve beside the accuracy matrix, with `pinned`'s curve for comparison."""
        from hidekit.figures.accuracy import overview

        return overview(self.record, pinned.record if pinned else None)

    @float32_by_default()
    def fill_bank(self, gigabytes: float = 1.0) -> None:
        """Keep each test image's feature under every prompt: then no readout needs the backbone.

        If those would exceed `gigabytes`, an image gets as many prompts as fit: its own task's,
        then the router's likeliest. Any other is computed when a readout asks for it.
        """
        model = self._model
        bank, train, test = model._bank, self._stream.train, self._stream.test
        features = bank.uninstructed(train.images + test.images)
        if not isinstance(model, TaskPrompts):
            return
        scores = torch.zeros(len(test), len(model.prompts))
        if self.config.router != "true":
            scores = model.task_logits(features[len(train) :]).detach()
        scores[range(len(test)), test.tasks] = torch.inf
        fit = min(len(model.prompts), max(1, gigabytes * 1e9 / (features[0].nbytes * len(test))))
        chosen = scores.topk(int(fit)).indices
        wanted = [test.select((chosen == t).any(1)).images for t in range(len(model.prompts))]
        with progress.job(sum(map(bank.missing, wanted, model.prompts))):
            bank.instructed(train.images, model.prompts, train.tasks)
            for images, prompt in zip(wanted, model.prompts, strict=True):
                bank.instructed(images, [prompt])

    def __repr__(self) -> str:
        rows = [f"  {name:<24}{value}" for name, value in self._facts().items()]
        return "\n".join([describe([self.record]), *rows])

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th style="text-align:left">{name}</th><td>{html.escape(value)}</td></tr>'
            for name, value in self._facts().items()
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(describe([self.record]))}'
            f"</b><table>{rows}</table>{self.plot().html()}</div>"
        )

    def _facts(self) -> dict[str, str]:
        record, config = self.record, self.config
        limit = f"at most {config.train_per_class}" if config.train_per_class else "no limit"
        facts = {
            "Final accuracy (FAA)": f"{self.faa:.2f}%",
            "Cumulative (CAA)": f"{self.caa:.2f}%",
            "Forgetting (FFM)": f"{self.ffm:.2f} points",
        }
        if len(self.accuracy) == 1:
            facts["Forgetting (FFM)"] = "not measured, since only one stage was scored"
        elif config.continues:
            facts["Forgetting (FFM)"] += ", of the new tasks only"
        if len(set(map(sum, record["task_confusion"]))) > 1:  # Else APG's metrics add nothing.
            facts["Average over stages"] = (
                f"{record['average_accuracy']:.2f}% of the images seen by then"
            )
            facts["Last stage"] = f"{record['last_accuracy']:.2f}% of all images"
        facts["New-task accuracy"] = f"{record['new_task_accuracy']:.2f}%"
        facts["Task-identity accuracy"] = f"{record['task_accuracy']:.2f}%, {task_source(config)}"
        facts["Tasks"] = f"{len(record['task_sizes'])}, with {len(self.classes)} classes"
        facts["Images"] = (
            f"{record['n_train']} training ({limit} per class), {record['n_test']} {config.split}"
        )
        if config.interim_share < 1:
            facts["Earlier stages"] = f"scored on {config.interim_share:.0%} of those"
        if record.get("skipped"):
            facts["Skipped files"] = counted(record["skipped"])
        if copies := describe_copies(record.get("copies")):
            facts["Copies"] = copies
        seconds = record["seconds"]["total"]
        facts["Time"] = f"{seconds:.0f} s on {record['device']} in {record['precision']}"
        return facts | {"Run": record["id"]}

    @float32_by_default()
    def _predict(
        self, pictures: Pictures, batch_size: int | None, task: Given
    ) -> tuple[list[str], Prediction]:
        if batch_size is not None and batch_size < 1:
            raise HidekitError(f"batch_size must be above 0, not {batch_size}.")
        images, method = as_images(pictures), self._predictor
        with method._bank.scratch(batch_size):
            prediction = predict(method, images, self._given(task, len(images)))
        return [image.name for image in images], prediction

    def _given(self, task: Given, images: int) -> Tensor | None:
        if self.config.scenario != "task":
            if task is not None:
                raise HidekitError("Only a run with scenario=task is given the task.")
            return None
        tasks, count = np.asarray(task), len(self.record["task_sizes"])
        known = np.isin(tasks, range(1, count + 1)).all()
        if not known or tasks.shape not in ((), (images,)):
            raise HidekitError(
                f"This run is task-incremental: give task, from 1 to {count}, "
                "as one number for all the images or one for each."
            )
        return torch.tensor(tasks).long().expand(images) - 1

    def _stored_folder(self) -> Path:
        """Whatever needs the model asks here first. A shipped record has none, and refuses."""
        return self.folder

    def _stored_probe(self, key: str) -> Any:
        """A probe's columns, where a run stands in for its model with those."""

    @cached_property
    def _predictor(self) -> Method:
        """The saved model alone: no stored features, no data."""
        return self._load(banked=False)

    @cached_property
    def _model(self) -> Method:
        """The saved model over the feature bank, for probes."""
        return self._load(banked=True)

    @cached_property
    def _stream(self) -> Stream:
        self._stored_folder()
        if self.config.continues:
            raise HidekitError("This needs every task's images, and a run from learn has not.")
        try:
            stream, hashes = load_stream(self.config), self.record["sha256"]
        except Absent as error:
            raise Absent(f"{error} If the run's data has moved, load it with data=.") from error
        same = (stream.train.digest, stream.test.digest) == (hashes["train"], hashes["test"])
        if not same or list(dict.fromkeys(stream.classes)) != self.classes:
            raise HidekitError(f"The images of {self.config.data} are not those of this run.")
        return stream

    def _bank(self, banked: bool) -> Bank:
        """In the precision that it was trained in, on this machine's device unless kept off it."""
        folder = self._stored_folder()
        device = "cpu" if self.config.device == "cpu" else "auto"
        config = self.config.replace(device=device, precision=self.record["precision"])
        try:
            bank = Bank(
                config, folder.parent / BANK if banked else None, self.record.get("timm_name")
            )
        except Absent as error:
            raise Absent(
                f"{error} If the run's backbone has moved, load it with backbone=."
            ) from error
        if not has_backbone(self.record, bank):
            raise HidekitError(
                f"The weights or the configuration of {config.backbone} are not those of this run."
            )
        return bank

    def _load(self, banked: bool) -> Method:
        bank, kind = self._bank(banked), self.config.method_class
        if method_name(kind) != self.config.method:
            warnings.warn(
                f"The code of {kind.__name__} may have changed since this run.", stacklevel=2
            )
        return kind(self.config, bank, store.read_model(self.folder)[0], self.record["task_sizes"])


def run(
    scale: str | None = None,
    *,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    callback: progress.Callback | None = None,
    **settings: Any,
) -> Run:
    """Learn the tasks one after another, or resume or return the stored run that does so.

    `scale` defaults to `$HIDEKIT_SCALE`, or `demo`. `settings` change its preset, and
    docs/settings.md lists them. `out` is the folder that holds runs. A class of your own that has
    no `version` trains afresh, unless you name the folder of a stopped run to `resume`.
    `callback` receives a dict with each epoch's losses, and one with each task's metrics.
    """
    config = _configure({"scale": scale}, settings)
    with progress.calling(callback):
        if not resume:
            return start(config, runs_folder(out))
        folder = Path(resume).expanduser().resolve()
        return _finish(Job(config, folder.parent, resume=folder))


def _configure(inherited: dict[str, Any], settings: dict[str, Any]) -> Config:
    config = configure(**inherited | with_protocol(settings))
    warn_of_unread(settings, [config.method], depth=4)
    return config


def start(config: Config, out: Path, in_hand: Path | None = None) -> Run:
    """The run of `config`, after saying what it will take if it is not stored."""
    shelf = Shelf(out)
    job = shelf.job(config, Needed)
    if not (job and job.finished) and (seconds := shelf.seconds(config)) >= _WORTH_SAYING:
        what = f"{method_title(config)} on {title(config.data)} at {config.scale} scale"
        downloads = "" if job else ", after downloads"
        progress.say(f"Running {what}: {in_words(seconds)} here{downloads}.")
    job = job or Job(config, out)
    if reason := fingerprint.why_not_reusable(config.method_class):
        progress.say(f"{config.method_class.__name__} runs afresh on every call: {reason}.")
    try:
        return _finish(job, in_hand)
    except KeyboardInterrupt:
        if reason and job.folder.is_dir():
            print(f"To go on, add resume={str(job.folder)!r} to hidekit.run.", file=sys.stderr)
        raise


def _finish(job: Job, in_hand: Path | None = None) -> Run:
    if not job.finished:
        job.finish(in_hand)
    record, asked = store.read_record(job.folder / store.RECORD), job.config.as_record()
    if config_of(record).key() != job.config.key():  # The same files, in a new place.
        with suppress(HidekitError):  # It may be read-only.
            store.amend_record(job.folder, lambda old: old | asked)
    if is_users_own(job.config.data) and (copies := describe_copies(record.get("copies"))):
        warnings.warn(copies, stacklevel=4)
    return Run(job.folder, record | asked)


def load(
    run_dir: str | Path, *, backbone: str | Path | None = None, data: str | Path | None = None
) -> Run:
    """Open a finished run's folder. If its `backbone` or `data` has moved, give the new place."""
    folder = Path(run_dir).expanduser().resolve()
    if not (folder / store.RECORD).is_file():
        if (folder / store.MODEL).is_file():
            raise HidekitError(f"The run in {folder} is unfinished; start it again to resume it.")
        inside = sorted(file.parent for file in folder.glob(f"*/{store.RECORD}"))
        hint = f"; choose from: {listing(inside)}" if inside else f": it has no {store.RECORD}"
        raise HidekitError(f"{folder} is not a run's folder{hint}.")
    record = store.read_record(folder / store.RECORD)
    moved = {k: absolute(v) for k, v in {"backbone": backbone, "data": data}.items() if v}
    opened = Run(folder, record | {"config": record["config"] | moved})
    if backbone:
        opened._bank(banked=False)
    if data:
        _ = opened._stream
    return opened
