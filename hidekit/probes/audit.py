"""Whether a model's prediction for an image depends on the rest of its batch."""

from collections.abc import Callable, Sequence, Sized
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.data.stream import Split
from hidekit.probes.access import probe, view
from hidekit.probes.arrays import as_array, check_same_length
from hidekit.runs.run import Run

ORDERS = ("task-sorted", "shuffled")


def batch_dependence(
    predict: Run | Callable[[Any], Any],
    images: Any = None,
    *,
    labels: Any = None,
    tasks: Any = None,
    batch_sizes: Sequence[int] = (8, 128),
    seed: int = 0,
) -> pd.DataFrame:
    """Predict each image alone, then in task-sorted and in shuffled batches of each size.

    `predict` receives some of `images`, as a tensor or array if they are one and else as a list.
    It returns a label or a row of logits for each, or a data frame with a `label` column. A run
    stands for its own model, and by default for its test images.

    A task-sorted batch holds one task's images only, as with a loader for each task. Without
    `tasks`, each label counts as one; without `labels` too, the given order is kept.

    `changed` is the per cent of labels that differ from those given alone. With `labels` there is
    also the `accuracy`, and with logits their largest `logit_change`.
    """
    if isinstance(predict, Run):
        predict, images, labels, tasks = _of_run(predict, images, labels, tasks)
    if not isinstance(images, Sized) or isinstance(images, str) or not len(images):
        raise HidekitError("Give the images that predict should receive, as a list or an array.")
    if not all(size >= 1 for size in batch_sizes):
        raise HidekitError(f"batch_sizes must be above 0, not {list(batch_sizes)}.")
    given = {k: as_array(v) for k, v in {"labels": labels, "tasks": tasks}.items() if v is not None}
    check_same_length(images=np.empty(len(images)), **given)
    groups = given.get("tasks", given.get("labels"))

    settings = [("alone", 1), *((order, size) for size in batch_sizes for order in ORDERS)]
    with progress.job(len(settings) * len(images)):
        outputs = [
            in_batches(predict, images, batches(len(images), size, order, groups, seed))
            for order, size in settings
        ]
    chosen = [output.argmax(1) if output.ndim == 2 else output for output in outputs]
    table = pd.DataFrame(settings, columns=["order", "batch_size"])
    table["changed"] = [100 * np.mean(best != chosen[0]) for best in chosen]
    if labels is not None:
        table["accuracy"] = [100 * np.mean(best == given["labels"]) for best in chosen]
    if outputs[0].ndim == 2:
        finite = [np.nan_to_num(output, neginf=0, posinf=0) for output in outputs]
        table["logit_change"] = [np.abs(output - finite[0]).max() for output in finite]
    return table


@probe
def audit_sample(run: Run, images: int = 120) -> pd.DataFrame:
    """`batch_dependence` on about so many of a run's test images. Each is predicted five times."""
    test = view(run)[1]
    rows = torch.arange(len(test)) % max(1, len(test) // images) == 0
    predict, *given = _of_split(run, test.select(rows))
    return batch_dependence(predict, given[0], labels=given[1], tasks=given[2])


def batches(count: int, size: int, order: str, groups: Any, seed: int) -> list[np.ndarray]:
    """Each batch's rows. A task-sorted one is drawn at random from within a single group."""
    rows = np.random.RandomState(seed).permutation(count)
    parts = [rows]
    if order != "shuffled" and groups is None:
        parts = [np.arange(count)]
    elif order != "shuffled":
        parts = [rows[groups[rows] == group] for group in np.unique(groups)]
    return [part[start : start + size] for part in parts for start in range(0, len(part), size)]


def in_batches(predict: Callable[[Any], Any], images: Any, plan: list[np.ndarray]) -> np.ndarray:
    """What `predict` gives for each image, in the order of `images`."""
    outputs = []
    for rows in plan:
        stacked = isinstance(images, np.ndarray | Tensor)
        output = predict(images[rows] if stacked else [images[row] for row in rows.tolist()])
        output = as_array(output["label"] if isinstance(output, pd.DataFrame) else output)
        if output.ndim not in (1, 2) or len(output) != len(rows):
            raise HidekitError(
                f"predict must return a label or a row of logits for each of its {len(rows)} "
                f"images, not the shape {list(output.shape)}."
            )
        outputs.append(output[:, 0] if output.shape[1:] == (1,) else output)
        progress.advance("audit", len(rows))
    return np.concatenate(outputs)[np.concatenate(plan).argsort()]


def _of_run(run: Run, images: Any, labels: Any, tasks: Any) -> tuple[Any, ...]:
    if images is not None:  # The user's labels are class names, or positions in `run.classes`.
        if labels is not None and as_array(labels).dtype.kind not in "iu":
            return lambda batch: run.predict(batch, len(batch)), images, labels, tasks
        return lambda batch: run.logits(batch, len(batch)), images, labels, tasks
    return _of_split(run, run._stream.test)


def _of_split(run: Run, test: Split) -> tuple[Any, ...]:
    def predict(batch: list[Any]) -> Tensor:
        given = [task_of[image] for image in batch] if run.config.scenario == "task" else None
        return run.logits([image.decode() for image in batch], len(batch), task=given)

    task_of = dict(zip(test.images, (test.tasks + 1).tolist(), strict=True))
    return predict, test.images, test.labels % len(run.classes), test.tasks
