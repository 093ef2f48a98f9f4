"""The difference between two runs, with an interval; and the metrics of other code's results."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from hidekit.core.errors import HidekitError, check_choice
from hidekit.data.sources import SOURCES, parts
from hidekit.runs import metrics
from hidekit.runs.records import Record, Runs, as_records, config_of

_MARKS = {"faa": "correct", "last_accuracy": "correct", "task_accuracy": "routed"}
_UNPAIRED = ("caa", "new_task_accuracy", "average_accuracy")


def summarise(accuracy: Any) -> pd.Series:
    """FAA, CAA, FFM, backward transfer and new-task accuracy of any accuracy matrix.

    Row t holds tasks 1 to t after learning task t. Entries beyond those are ignored.
    """
    return pd.Series(metrics.summary(metrics.triangle(accuracy)))


def compare(a: Runs, b: Runs, metric: str = "faa") -> pd.Series:
    """The `difference` of `a` from `b` in points, and its 95% interval from `low` to `high`.

    Each is a run or a list of seeds. The interval is `paired` image by image where the metric is
    one of the last stage, and with several seeds on each side it also covers their spread.
    """
    check_choice("metric", metric, (*_MARKS, *_UNPAIRED))
    sides = [sorted(as_records(s), key=lambda r: r["config"]["seed"]) for s in (a, b)]
    if not all(sides):
        raise HidekitError("compare needs at least one run on each side.")
    if len({_test_images(record) for side in sides for record in side}) > 1:
        raise HidekitError("These runs were tested on different images, so they cannot be paired.")
    values = [np.array([record[metric] for record in side]) for side in sides]
    images, marks = sides[0][0]["n_test"], _MARKS.get(metric, "")
    if paired := all(record.get(marks) for side in sides for record in side):
        one, other = (np.mean([_marks(r, marks, metric) for r in side], axis=0) for side in sides)
        # Half an image more of each outcome (Agresti and Min, 2005), so that it is never zero.
        variance = ((one - other).var() * images + 100**2) / (images + 2) ** 2
    else:  # One more right and one more wrong on each side (Agresti and Caffo, 2000).
        shares = [(own.mean() * images + 100) / (images + 2) for own in values]
        variance = sum(share * (100 - share) for share in shares) / (images + 2)
    freedom, fewest = np.inf, min(map(len, values))
    if fewest > 1:
        seeds = [[record["config"]["seed"] for record in side] for side in sides]
        spreads = [values[0] - values[1]] if seeds[0] == seeds[1] else values
        between = sum(own.var(ddof=1) / len(own) for own in spreads)
        variance += between
        freedom = (fewest - 1) * (variance / max(between, 1e-9)) ** 2  # Satterthwaite's.
    difference, half = (
        values[0].mean() - values[1].mean(),
        student.ppf(0.975, freedom) * variance**0.5,
    )
    result = {"difference": difference, "low": difference - half, "high": difference + half}
    return pd.Series(result | {"paired": paired, "images": images, "seeds": fewest}, dtype=object)


def _test_images(record: Record) -> tuple[Any, ...]:
    """A named data set's images are the same whether they came as an archive or as files."""
    c = config_of(record)
    same = record["sha256"].get("test_images") or (c.data, c.split, c.test_list)
    if parts(c.data)[0] in SOURCES and not (c.train_list or c.test_list):
        same = c.data, c.split == "validation" and c.train_per_class
    return same, record["n_test"], *sorted(record["classes"])


def _marks(record: Record, key: str, metric: str) -> np.ndarray:
    """Each test image's part in the metric, in an order that no seed changes."""
    names = [(d, name) for d in record.get("domains", [""]) for name in record["classes"]]
    texts = record[key] + [""] * (len(names) - len(record[key]))  # A class may have no test image.
    classes = [100.0 * np.array(list(text), dtype=int) for text in texts]
    if metric == "faa":  # It weighs tasks alike, whatever their number of images.
        tasks = np.repeat(range(len(record["task_sizes"])), record["task_sizes"])
        counts = np.bincount(tasks, list(map(len, classes)))
        each = record["n_test"] / np.count_nonzero(counts)
        classes = [own * each / max(counts[t], 1) for own, t in zip(classes, tasks, strict=True)]
    return np.concatenate([classes[i] for i in sorted(range(len(names)), key=names.__getitem__)])
