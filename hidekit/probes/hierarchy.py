"""The paper's decomposition of the loss (Theorems 1, 3 and 5), and of the errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy.special import log_softmax, logsumexp
from torch import Tensor

from hidekit.core.errors import HidekitError, check_choice
from hidekit.data.images import Image
from hidekit.data.stream import class_tasks
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import probe, view
from hidekit.probes.arrays import as_array, check_same_length
from hidekit.runs.metrics import CAUSES
from hidekit.runs.run import Run


def decompose(
    task_logits: Any,
    own_logits: Any,
    routed_logits: Any,
    labels: Any,
    tasks_of_classes: Any,
    *,
    scenario: str = "class",
) -> pd.Series:
    """Mean cross-entropies in nats, their bound, and each cause's share of images in per cent.

    `task_logits` is [N, tasks]. `own_logits` and `routed_logits` are [N, classes], under each
    image's true task's prompt and under the routed one. `labels` [N] and `tasks_of_classes`
    [classes] count from 0. An error has the first cause that applies: the image was routed to
    the wrong task; it was given another class of its own task; or a class of another task.

    In the `task` scenario the task is given, so only `own_logits` count. In the `domain` scenario
    each task has its own columns for the same classes, in the same order, and they add up.
    """
    check_choice("scenario", scenario, ("class", "task", "domain"))
    routing, unrouted, routed = (
        as_array(a).astype(float) for a in (task_logits, own_logits, routed_logits)
    )
    labels, owner = as_array(labels), as_array(tasks_of_classes)
    _check(routing, unrouted, routed, labels, owner)
    tasks, images = owner[labels], np.arange(len(labels))

    def entropy(logits: np.ndarray, targets: np.ndarray) -> float:
        return float(0 - log_softmax(logits, axis=1)[images, targets].mean())

    within, count = np.where(owner == tasks[:, None], unrouted, -np.inf), routing.shape[1]
    if scenario == "task":
        routing, routed = np.where(np.arange(count) == tasks[:, None], 0, -np.inf), within
    h_wtp, h_tii, slack = entropy(within, labels), entropy(routing, tasks), 0.0
    inside = owner[routed.argmax(1)] == tasks
    if scenario == "domain":
        if not np.array_equal(owner, np.arange(count).repeat(len(owner) // count)):
            raise HidekitError("Each domain needs equally many classes, in adjacent columns.")
        inside, slack = within.argmax(1) != labels, np.log(count)
        routed = logsumexp(routed.reshape(len(routed), count, -1), axis=1)
        labels = labels % routed.shape[1]
    h_tap, wrong = entropy(routed, labels), routed.argmax(1) != labels
    misrouted, bound = routing.argmax(1) != tasks, max(h_wtp + h_tii + slack, h_tap)
    causes = (misrouted, ~misrouted & inside, ~misrouted & ~inside)
    shares = {name: wrong & cause for name, cause in zip(CAUSES, causes, strict=True)}
    shares |= {"correct": ~wrong, "correct despite the wrong task": ~wrong & misrouted}
    entropies = {"H_WTP": h_wtp, "H_TII": h_tii, "H_TAP": h_tap, "bound": bound}
    return pd.Series(entropies | {name: 100 * mask.mean() for name, mask in shares.items()})


def _check(
    routing: np.ndarray,
    unrouted: np.ndarray,
    routed: np.ndarray,
    labels: np.ndarray,
    owner: np.ndarray,
) -> None:
    if [a.ndim for a in (routing, unrouted, routed, labels, owner)] != [2, 2, 2, 1, 1]:
        raise HidekitError("Logits must have two axes, and labels and tasks_of_classes one.")
    check_same_length(task_logits=routing, own_logits=unrouted, routed_logits=routed, labels=labels)
    if not unrouted.shape[1] == routed.shape[1] == len(owner):
        raise HidekitError(f"Class logits need a column for each of the {len(owner)} classes.")
    ranges = {"labels": (labels, len(owner)), "tasks_of_classes": (owner, routing.shape[1])}
    for name, (values, count) in ranges.items():
        if values.dtype.kind not in "iu" or not np.isin(values, range(count)).all():
            raise HidekitError(f"{name} must be whole numbers from 0 to {count - 1}.")


def task_logits(model: TaskPrompts, images: Sequence[Image], true_tasks: Tensor) -> Tensor:
    """The router's scores. One that is told the task is certain of it."""
    if model.config.router == "true":
        return F.one_hot(true_tasks, len(model.prompts)).float().log()
    return model.task_logits(model.bank.uninstructed(images))


@probe
@torch.no_grad()
def decomposition(run: Run) -> pd.Series:
    """`decompose` on a run's test images after its last task."""
    model, test = view(run, TaskPrompts)
    routing = task_logits(model, test.images, test.tasks)
    unrouted = model.score(model.features_in_tasks(test.images, test.tasks))
    routed = model.prediction(test.images, test.tasks).logits
    owners = class_tasks(model.task_sizes)
    return decompose(routing, unrouted, routed, test.labels, owners, scenario=run.config.scenario)
