"""Metrics of an accuracy matrix, in the matrix's own unit.

`accuracy[t][i]` is the accuracy on task i after learning task t. Only entries with i <= t are
read, so rows may be ragged or padded.
"""

from collections.abc import Sequence
from statistics import fmean

Matrix = Sequence[Sequence[float]]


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


def new_task_accuracy(accuracy: Matrix) -> float:
    """The mean accuracy on a task just after learning it."""
    return fmean(row[t] for t, row in enumerate(accuracy))


def stage_accuracy(accuracy: Matrix, images: Sequence[int]) -> list[float]:
    """APG's A_t: the accuracy on all test images seen by then, given each task's `images`."""
    return [fmean(row[: t + 1], images[: t + 1]) for t, row in enumerate(accuracy)]
