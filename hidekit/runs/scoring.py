"""From a method's predictions to a run's record.

A method always learns new classes. In a domain-incremental stream those are the pairs of a domain
and a class, so every method serves every scenario unchanged (the HiDe-Prompt paper's Appendix A).
"""

from collections.abc import Sequence
from itertools import compress
from math import floor
from statistics import fmean

import torch
from torch import Tensor

from hidekit.data.images import Image
from hidekit.data.stream import Split, class_ranges, class_tasks
from hidekit.methods.base import Method, Prediction
from hidekit.runs import metrics
from hidekit.runs.records import Record

METRICS = (
    *("faa", "caa", "ffm", "bwt", "new_task_accuracy", "task_accuracy"),
    *("average_accuracy", "last_accuracy"),
)


@torch.no_grad()
def predict(method: Method, images: Sequence[Image], tasks: Tensor | None) -> Prediction:
    """Only the task-incremental scenario, and a router that says it is an oracle, read `tasks`."""
    return conclude(method, method.prediction(images, tasks), tasks)


def conclude(method: Method, prediction: Prediction, given: Tensor | None) -> Prediction:
    logits, sizes = prediction.logits, method.task_sizes
    if method.config.scenario == "domain":  # P(y) = Σ_i P(y | i)·P(i)
        return prediction._replace(logits=logits.unflatten(1, (-1, sizes[0])).logsumexp(1))
    if method.config.scenario == "task":
        assert given is not None
        others = class_tasks(sizes) != given[:, None]
        return prediction._replace(logits=logits.masked_fill(others, -torch.inf), tasks=given)
    return prediction


def score(method: Method, seen: Split) -> Record:
    return marked(predict(method, seen.images, seen.tasks), seen)


def marked(prediction: Prediction, seen: Split) -> Record:
    """One row of the accuracy matrix, in per cent, and which images were right and routed right."""
    tasks = int(seen.tasks.max()) + 1
    labels = seen.labels % prediction.logits.shape[1]  # Domains repeat the same classes.
    right = prediction.logits.argmax(1) == labels
    pairs = torch.bincount(seen.tasks * tasks + prediction.tasks, minlength=tasks**2)
    confusion = pairs.view(tasks, tasks)  # [true, inferred]
    accuracy = 100 * seen.tasks.bincount(right.double()) / seen.tasks.bincount()
    counts = seen.labels.bincount().tolist()

    def by_class(marks: Tensor) -> list[str]:
        return ["".join(map(str, of_class.tolist())) for of_class in marks.int().split(counts)]

    return {
        "accuracy": accuracy[int(seen.tasks.min()) :].tolist(),  # A continued run lacks the first.
        "task_accuracy": 100 * int(confusion.trace()) / len(seen),
        "task_confusion": confusion.tolist(),
        "correct": by_class(right),
        "routed": by_class(prediction.tasks == seen.tasks),
    }


def results(stages: list[Record]) -> Record:
    """The part of a record that holds the scores after each task."""
    last = ("task_accuracy", "task_confusion", "correct", "routed")
    record = {
        "accuracy": [stage["accuracy"] for stage in stages],
        "task_accuracy_curve": [stage["task_accuracy"] for stage in stages],
    }
    return record | {key: stages[-1].get(key) for key in last}


def with_metrics(record: Record) -> Record:
    """The record with its metrics, computed afresh from its scores."""
    images = list(map(sum, record["task_confusion"]))[-len(record["accuracy"]) :]
    stages = metrics.stage_accuracy(record["accuracy"], images)
    comparable = comparable_accuracy(record)
    return {
        **record,
        **metrics.summary(record["accuracy"]),
        "ffm": metrics.ffm(comparable),
        "bwt": metrics.bwt(comparable),
        "average_accuracy": fmean(stages),
        "last_accuracy": stages[-1],
    }


def comparable_accuracy(record: Record) -> list[list[float]]:
    """The accuracy matrix, with its last stage scored on the same images as the earlier ones."""
    accuracy, share = record["accuracy"], record["config"]["interim_share"]
    if share == 1:
        return accuracy
    marks = [
        "".join(compress(of_class, sampled(len(of_class), share))) for of_class in record["correct"]
    ]
    tasks = class_ranges(record["task_sizes"])[-len(accuracy) :]
    by_task = ["".join(marks[task.start : task.stop]) for task in tasks]
    return [*accuracy[:-1], [100 * task.count("1") / len(task) for task in by_task]]


def sampled(images: int, share: float) -> list[bool]:
    """Which of a class's test images score the stages before the last, as in `Stream.seen`."""
    return [floor(i * share + 1e-9) > floor((i - 1) * share + 1e-9) for i in range(images)]
