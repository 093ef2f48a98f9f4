"""Metrics of an accuracy matrix, in the matrix's own unit.

`accuracy[t][i]` is the accuracy on task i after learning task t. Only entries with i <= t are
read, so rows may be ragged or padded.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from hidekit.core.errors import HidekitError

Matrix = Sequence[Sequence[float]]
CAUSES = ("wrong task", "wrong class within the task", "confusion across tasks")  # Of an error.


def average_accuracy(accuracy: Matrix) -> list[float]:
    """AA_t for every t: the mean over the tasks seen by then."""
    return [fmean(row[: t + 1]) for t, row in enumerate(accuracy)]


def faa(accuracy: Matrix) -> float:
    """Final average accuracy."""
    return average_accuracy(accuracy)[-1]


def caa(accuracy: Matrix) -> float:
    """Cumulative average accuracy."""
    return fmean(average_accuracy(accuracy))


def ffm(accuracy: Matrix) -> float:
    """Final forgetting: each earlier task's best accuracy before the end, less its last one."""
    *earlier, last = accuracy
    drops = [max(row[i] for row in earlier[i:]) - last[i] for i in range(len(earlier))]
    return fmean(drops) if drops else 0.0


def bwt(accuracy: Matrix) -> float:
    """Backward transfer: each earlier task's last accuracy, less that just after learning it."""
    *earlier, last = accuracy
    return fmean([last[t] - row[t] for t, row in enumerate(earlier)] or [0.0])


def new_task_accuracy(accuracy: Matrix) -> float:
    """The mean accuracy on a task just after learning it."""
    return fmean(row[t] for t, row in enumerate(accuracy))


def stage_accuracy(accuracy: Matrix, images: Sequence[int]) -> list[float]:
    """APG's A_t: the accuracy on all test images seen by then, given each task's `images`."""
    return [fmean(row[: t + 1], images[: t + 1]) for t, row in enumerate(accuracy)]


def summary(accuracy: Matrix) -> dict[str, float]:
    return {metric.__name__: metric(accuracy) for metric in (faa, caa, ffm, bwt, new_task_accuracy)}


def triangle(matrix: Any) -> list[list[float]]:
    """Other code's matrix, checked and cut to the entries that are read.

    It may be a list of rows, an array, a data frame or a tensor on any device.
    """
    try:
        given = matrix.to_numpy() if hasattr(matrix, "to_numpy") else matrix
        whole = [np.array([_number(entry) for entry in row]) for row in given]
    except (TypeError, ValueError, RuntimeError) as error:
        raise HidekitError("An accuracy matrix needs a row of numbers for each stage.") from error
    rows = [row[: t + 1].tolist() for t, row in enumerate(whole)]
    below = any(any(row[:-1]) for row in rows)
    above = any(np.nan_to_num(row[t + 1 :]).any() for t, row in enumerate(whole))
    missing = any(len(row) <= t or not np.isfinite(row).all() for t, row in enumerate(rows))
    if not rows or missing or (above and not below):
        raise HidekitError(
            "Row t of an accuracy matrix must hold tasks 1 to t after learning task t; "
            "if yours has a row for each task, transpose it."
        )
    return rows


def _number(entry: Any) -> float:
    if entry is None:
        return np.nan
    return float(entry.item() if hasattr(entry, "item") else entry)


def share_on_earlier(weights: Any) -> Any:
    """From a frame of `probes.component_attention` to one of `probes.old_prompt_attention`."""
    then = weights.query("source <= task")
    then = then.assign(old=then["weight"].where(then["source"] < then["task"], 0))
    sums = then.groupby(["task", "block"], as_index=False)[["old", "weight"]].sum()
    shares = {"share": sums["old"] / sums["weight"], "even": 1 - 1 / sums["task"]}
    return sums[["task", "block"]].assign(**shares)
