"""The difference between two methods, with an interval; and the metrics of other code's results."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm
from scipy.stats import t as student

from hidekit.core.errors import HidekitError, check_choice
from hidekit.data.sources import SOURCES, parts
from hidekit.runs import metrics
from hidekit.runs.records import Record, Runs, as_records, config_of

METRICS = ("faa", "last_accuracy", "task_accuracy", "caa", "new_task_accuracy", "average_accuracy")
# What an interval is about.
TWO_RUNS = "these two runs only"
LONE_RUN = "the methods, if the side with one seed varies no more than the other"
OVER_SEEDS = "the methods, over seeds"
# The field of a record that says, for each test image, whether it counted towards the metric.
_MARKS = {"faa": "correct", "last_accuracy": "correct", "task_accuracy": "routed"}
_QUANTILE = 0.975

Side = Sequence[Record]
"""One method's runs, in the order of their seeds."""


def summarise(accuracy: Any) -> pd.Series:
    """FAA, CAA, FFM, backward transfer and new-task accuracy of any accuracy matrix.

    Row t holds tasks 1 to t after learning task t. Entries beyond those are ignored.
    """
    return pd.Series(metrics.summary(metrics.triangle(accuracy)))


def compare(a: Runs, b: Runs, metric: str = "faa") -> pd.Series:
    """The `difference` of `a` from `b` in points, and its 95% interval from `low` to `high`.

    Each side is a run, or one method's runs with different seeds. The interval covers the choice
    of test `images`, `paired` one by one where the metric is of the last stage. If either side has
    several seeds, it also covers their spread. `seeds` counts those of the smaller side, and
    `about` says in words how far the interval reaches.
    """
    check_choice("metric", metric, METRICS)
    one, other = _side(a), _side(b)
    groups = _by_test_images(one, other)
    paired = metric in _MARKS and all(record.get(_MARKS[metric]) for record in (*one, *other))
    if paired:
        variance = fmean(_paired_variance(*group, metric) for group in groups)
    else:
        variance = sum(fmean(_variance(record, metric) for record in side) for side in (one, other))

    # Each source of error keeps its own quantile (Banerjee, 1961). Pooled degrees of freedom, as
    # in Welch's test, cover too little with two or three seeds.
    margins = [norm.ppf(_QUANTILE) * np.sqrt(variance), *_seed_margins(one, other, metric)]
    margin = float(np.linalg.norm(margins))
    difference = float(_values(one, metric).mean() - _values(other, metric).mean())
    result = {
        "difference": difference,
        "low": difference - margin,
        "high": difference + margin,
        "paired": paired,
        "images": min(record["n_test"] for record in one),
        "seeds": min(len(one), len(other)),
        "about": _about(one, other),
    }
    return pd.Series(result, dtype=object)


def _about(one: Side, other: Side) -> str:
    if len(one) == len(other) == 1:
        return TWO_RUNS
    return LONE_RUN if 1 in (len(one), len(other)) else OVER_SEEDS


def _side(runs: Runs) -> Side:
    side = sorted(as_records(runs), key=lambda record: record["config"]["seed"])
    if not side:
        raise HidekitError("compare needs at least one run on each side.")
    if len(set(seeds := _seeds(side))) < len(side):
        raise HidekitError(
            f"Each side of compare is one method with different seeds, but one has seeds {seeds}."
        )
    return side


def _seeds(side: Side) -> list[int]:
    return [record["config"]["seed"] for record in side]


def _values(side: Side, metric: str) -> np.ndarray:
    return np.array([record[metric] for record in side])


def _seed_margins(one: Side, other: Side, metric: str) -> list[float]:
    """Half the width of Student's interval, for each independent sample of seeds."""
    fewer, more = sorted([_values(one, metric), _values(other, metric)], key=len)
    if len(more) == 1:
        return []
    if len(fewer) == 1:  # The lone run is taken to vary as much as the other side's runs do.
        return [_margin(more) * np.sqrt(1 + len(more))]
    if _seeds(one) == _seeds(other):  # A seed gives both sides the same class order.
        return [_margin(more - fewer)]
    return [_margin(more), _margin(fewer)]


def _margin(values: np.ndarray) -> float:
    return student.ppf(_QUANTILE, len(values) - 1) * values.std(ddof=1) / np.sqrt(len(values))


def _by_test_images(one: Side, other: Side) -> list[tuple[Side, Side]]:
    """The runs in groups that share their test images: all together, or else seed by seed."""
    records = [*one, *other]
    if len(set(map(_test_images, records))) == 1:
        return [(one, other)]
    problem = "These runs were tested on different images, so they cannot be paired."
    if not all(config_of(record).classes_per_task for record in records):
        raise HidekitError(problem)
    if _seeds(one) != _seeds(other):
        raise HidekitError(
            f"{problem} With classes_per_task, the seed chooses the classes: "
            "give both sides the same seeds."
        )
    if list(map(_test_images, one)) != list(map(_test_images, other)):
        raise HidekitError(problem)
    return [([a], [b]) for a, b in zip(one, other, strict=True)]


def _test_images(record: Record) -> tuple[Any, ...]:
    """A value that is equal for runs with the same test images."""
    config = config_of(record)
    named = parts(config.data)[0] in SOURCES and not (config.train_list or config.test_list)
    source: Any
    if not named:
        source = record["sha256"].get("test_images", (config.data, config.split, config.test_list))
    elif config.split == "validation":  # These are the images that training left over.
        source = config.data, config.split, config.train_per_class
    else:  # They are the same, whether they came as an archive or as files.
        source = config.data
    return source, record["n_test"], *sorted(record["classes"])


def _paired_variance(one: Side, other: Side, metric: str) -> float:
    """The variance of the difference, over draws of the test images that all the runs share."""
    a, b = (np.mean([_marks(record, metric) for record in side], axis=0) for side in (one, other))
    # Half an image more of each outcome (Agresti and Min, 2005), so that it is never zero.
    return ((a - b).var() * len(a) + 100**2) / (len(a) + 2) ** 2


def _marks(record: Record, metric: str) -> np.ndarray:
    """Each test image's part in the metric, in an order that no seed changes."""
    names = [(domain, name) for domain in record.get("domains", [""]) for name in record["classes"]]
    texts = record[_MARKS[metric]]
    texts = texts + [""] * (len(names) - len(texts))  # The last classes may have no test image.
    classes = [100.0 * np.array(list(text), dtype=int) for text in texts]
    if metric == "faa":  # It weighs tasks alike, whatever their number of images.
        tasks = np.repeat(range(len(record["task_sizes"])), record["task_sizes"])
        counts = np.bincount(tasks, list(map(len, classes)))
        weights = counts[counts > 0].mean() / counts.clip(min=1)
        classes = [marks * weights[task] for marks, task in zip(classes, tasks, strict=True)]
    by_name = dict(zip(names, classes, strict=True))
    return np.concatenate([by_name[name] for name in sorted(names)])


def _variance(record: Record, metric: str) -> float:
    """An upper bound on the variance of one run's metric, over draws of the test images.

    The metric is a weighted sum of the accuracy matrix. Tasks have different images, so their
    variances add. A task's stages share images, so at worst their standard deviations add.
    """
    if metric == "task_accuracy":
        return float(_share_variance(record[metric], record["n_test"]))
    stages = len(record["accuracy"])
    images = np.sum(record["task_confusion"], axis=1)[-stages:]  # Of each task.
    scored = np.tile(images.astype(float), (stages, 1))  # [stage, task]
    scored[:-1] *= config_of(record).interim_share
    accuracy = np.array([row + [0] * (stages - len(row)) for row in record["accuracy"]])
    deviations = _weights(metric, images) * np.sqrt(_share_variance(accuracy, scored))
    return float((deviations.sum(axis=0) ** 2).sum())


def _weights(metric: str, images: np.ndarray) -> np.ndarray:
    """The weight in `metric` of each entry of the accuracy matrix, given each task's `images`."""
    if metric == "new_task_accuracy":
        return np.eye(len(images)) / len(images)
    weights = np.tri(len(images))
    if metric in ("last_accuracy", "average_accuracy"):
        weights *= images
    weights /= weights.sum(axis=1, keepdims=True)
    if metric in ("faa", "last_accuracy"):
        weights[:-1] = 0
    return weights / weights.sum()


def _share_variance(percent: Any, images: Any) -> Any:
    """With one more image right and one more wrong (Agresti and Caffo, 2000)."""
    adjusted = (percent * images + 100) / (images + 2)
    return adjusted * (100 - adjusted) / (images + 2)
