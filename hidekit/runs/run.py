"""A finished run, and the two ways to get one."""

import html
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image as Pillow
from torch import Tensor

from hidekit import progress
from hidekit.bank import Bank
from hidekit.config import Config, configure
from hidekit.data.division import load_stream
from hidekit.data.folders import as_images
from hidekit.data.stream import Stream
from hidekit.errors import HidekitError, listing
from hidekit.files import runs_folder
from hidekit.methods import new_method
from hidekit.methods.base import Method, Prediction
from hidekit.methods.scenarios import conclude
from hidekit.methods.sprompt import SPrompt
from hidekit.runs import store
from hidekit.runs.continuing import settings_after
from hidekit.runs.engine import BANK, Job
from hidekit.runs.record import describe
from hidekit.validation import with_protocol

if TYPE_CHECKING:
    import pandas as pd

    from hidekit.figures.canvas import Plot

Picture = str | Path | Pillow.Image | np.ndarray
Pictures = Picture | Sequence[Picture]
Given = int | Sequence[int] | None


class Run:
    """A finished run: its record, and its model for new images. `run` and `load` return one."""

    def __init__(self, folder: Path, record: store.Record) -> None:
        self.folder = folder
        self.record: store.Record = record | {"run_dir": str(folder)}
        self.config = Config(**record["config"])
        self.faa: float = record["faa"]
        self.caa: float = record["caa"]
        self.ffm: float = record["ffm"]
        self.accuracy: list[list[float]] = record["accuracy"]
        self.classes: list[str] = record["classes"]

    def vary(self, **settings: Any) -> "Run":
        """This run with `settings` changed. A change of readout alone trains nothing."""
        return run(**self.config.changes() | with_protocol(settings), out=self.folder.parent)

    def learn(self, data: str | Path, *, out: str | Path | None = None, **settings: Any) -> "Run":
        """A new run whose model also knows the classes in `data`. This one stays as it is.

        It needs no earlier image, so its accuracies are of the new classes, among all classes.
        """
        inherited: dict[str, Any] = settings_after(self.folder, self.record) | {"data": data}
        return run(**inherited | with_protocol(settings), out=out or self.folder.parent)

    def logits(
        self, images: Pictures, batch_size: int | None = None, *, task: Given = None
    ) -> Tensor:
        """[N, classes] for files, folders, Pillow images or uint8 arrays, ordered as `classes`.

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

    def plot(self, pinned: "Run | None" = None) -> "Plot":
        """The accuracy curve beside the accuracy matrix, with `pinned`'s curve for comparison."""
        from hidekit.figures.accuracy import overview

        return overview(self.record, pinned.record if pinned else None)

    def fill_bank(self, gigabytes: float = 1.0) -> None:
        """Keep each test image's feature under every prompt: then no readout needs the backbone.

        If those would exceed `gigabytes`, an image gets as many prompts as fit: its own task's,
        then the router's likeliest. Any other is computed when a readout asks for it.
        """
        model, train, test = self._model, self._stream.train, self._stream.test
        features = model.bank.uninstructed(train.images + test.images)
        if not isinstance(model, SPrompt):
            return
        scores = torch.zeros(len(test), len(model.prompts))
        if self.config.router != "true":
            scores = model.readout.task_logits(features[len(train) :])
        scores[range(len(test)), test.tasks] = torch.inf
        fit = min(len(model.prompts), max(1, gigabytes * 1e9 / (features[0].nbytes * len(test))))
        chosen = scores.topk(int(fit)).indices
        wanted = [test.select((chosen == t).any(1)).images for t in range(len(model.prompts))]
        with progress.job(sum(map(model.bank.missing, wanted, model.prompts))):
            model.bank.instructed(train.images, model.prompts, train.tasks)
            for images, prompt in zip(wanted, model.prompts, strict=True):
                model.bank.instructed(images, [prompt], torch.zeros(len(images), dtype=torch.long))

    def __repr__(self) -> str:
        rows = [f"  {name:<24}{value}" for name, value in self._facts().items()]
        return "\n".join([describe([self.record]), *rows])

    def _repr_html_(self) -> str:
        from hidekit.figures.canvas import as_html

        rows = "".join(
            f'<tr><th style="text-align:left">{name}</th><td>{html.escape(value)}</td></tr>'
            for name, value in self._facts().items()
        )
        title = html.escape(describe([self.record]))
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{title}</b>'
            f"<table>{rows}</table>{as_html(self.plot())}</div>"
        )

    def _facts(self) -> dict[str, str]:
        record, limit = self.record, self.config.train_per_class
        share = f"at most {limit} per class" if limit else "no limit per class"
        by_stage = {  # APG's metrics, which weigh every image alike and not every task.
            "Average over stages": f"{record['average_accuracy']:.2f}% of the images seen by then",
            "Last stage": f"{record['last_accuracy']:.2f}% of all images",
        }
        return {
            "Final accuracy (FAA)": f"{self.faa:.2f}%",
            "Cumulative (CAA)": f"{self.caa:.2f}%",
            "Forgetting (FFM)": f"{self.ffm:.2f} points",
            **(by_stage if self.config.method == "apg" or self.config.first_task else {}),
            "New-task accuracy": f"{record['new_task_accuracy']:.2f}%",
            "Task-identity accuracy": f"{record['task_accuracy']:.2f}%",
            "Tasks": f"{len(record['task_sizes'])}, with {len(self.classes)} classes",
            "Images": f"{record['n_train']} training ({share}), "
            f"{record['n_test']} {self.config.split}",
            "Time": f"{record['seconds']['total']:.0f} s on {record['device']} "
            f"in {record['precision']}",
            "Run": self.folder.name,
        }

    def _predict(
        self, pictures: Pictures, batch_size: int | None, task: Given
    ) -> tuple[list[str], Prediction]:
        if batch_size is not None and batch_size < 1:
            raise HidekitError(f"batch_size must be above 0, not {batch_size}.")
        images, bank = as_images(pictures), self._predictor.bank
        given = self._given(task, len(images))
        with bank.scratch(batch_size):
            prediction = self._predictor.predict(images, given)
        return [image.name for image in images], self._conclude(prediction, given)

    def _conclude(self, prediction: Prediction, given: Tensor | None) -> Prediction:
        return conclude(prediction, self.config.scenario, self.record["task_sizes"], given)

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

    @cached_property
    def _predictor(self) -> Method:
        """The saved model alone: no stored features, no data."""
        return self._load(None)

    @cached_property
    def _model(self) -> Method:
        """The saved model over the feature bank, for probes."""
        return self._load(self.folder.parent / BANK)

    @cached_property
    def _stream(self) -> Stream:
        if self.config.continues:
            raise HidekitError("This needs every task's images, and a run from learn has not.")
        stream, hashes = load_stream(self.config), self.record["sha256"]
        if (stream.train.digest, stream.test.digest) != (hashes["train"], hashes["test"]):
            raise HidekitError(f"The images of {self.config.data} have changed since this run.")
        return stream

    def _load(self, bank_folder: Path | None) -> Method:
        """In the precision that it was trained in, on this machine's device unless kept off it."""
        device: Any = "cpu" if self.config.device == "cpu" else "auto"
        config = replace(self.config, device=device, precision=self.record["precision"])
        bank = Bank(config, bank_folder)
        if bank.weights.sha256 != self.record["sha256"]["weights"]:
            raise HidekitError(
                f"The weights of {self.config.backbone} have changed since this run."
            )
        method = new_method(self.config, bank, to_learn=False)
        method.load(store.read_model(self.folder)[0])
        return method


def run(scale: str | None = None, *, out: str | Path | None = None, **settings: Any) -> Run:
    """Learn the tasks one after another, or resume or return the stored run that does so.

    `scale` defaults to `$HIDEKIT_SCALE`, or `demo`. `settings` change its preset, and
    docs/settings.md lists them. `out` is the folder that holds runs.
    """
    job = Job(configure(scale, **settings), runs_folder(out))
    job.finish()
    record = store.read_record(job.folder / store.RECORD)
    asked = {"config": asdict(job.config)}
    if Config(**record["config"]).key() != job.config.key():  # The same files, in a new place.
        store.amend_record(job.folder, lambda old: old | asked)
    return Run(job.folder, record | asked)


def as_records(source: "Runs") -> list[store.Record]:
    """The records of a run, a record, or several of either."""
    items = [source] if isinstance(source, Run | dict) else source
    return [item.record if isinstance(item, Run) else item for item in items]


Runs = Run | store.Record | Sequence[Run | store.Record]


def load(run_dir: str | Path) -> Run:
    """Open a finished run's folder."""
    folder = Path(run_dir).expanduser().resolve()
    if (folder / store.RECORD).is_file():
        return Run(folder, store.read_record(folder / store.RECORD))
    if (folder / store.MODEL).is_file():
        raise HidekitError(f"The run in {folder} is unfinished; start it again to resume it.")
    inside = sorted(file.parent for file in folder.glob(f"*/{store.RECORD}"))
    hint = f"; choose from: {listing(inside)}" if inside else f": it has no {store.RECORD}"
    raise HidekitError(f"{folder} is not a run's folder{hint}.")
