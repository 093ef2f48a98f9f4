"""The knowledge pool: what APG keeps of a class, and batches drawn from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hidekit.core.tensors import State
from hidekit.data.stream import Task
from hidekit.methods.base import pack, unpack
from hidekit.methods.statistics import ClassStatistics, Mixtures, summarise

_JITTER = 1e-5


class Recalled(NamedTuple):
    """Samples of the stored classes. A row's query and feature are drawn independently."""

    queries: Tensor  # [R, width]
    features: Tensor  # [R, width]
    centroids: Tensor  # Its class's mean prompt: [R, n, width]
    labels: Tensor  # [R]


def memorise(kept: State, task: Task, queries: Tensor, features: Tensor, prompts: Tensor) -> State:
    """The pool with `task`'s entries added or renewed. Earlier ones never change."""
    earlier = task.classes.start
    entries: State = {}
    for name, rows in (("queries", queries), ("features", features)):
        classes = list(unpack(kept, name, ClassStatistics))[:earlier]
        entries |= pack(name, classes + [_gaussian(group) for group in task.by_class(rows)])
    centroids = torch.stack([group.mean(0) for group in task.by_class(prompts)])
    entries["centroids"] = torch.cat([kept.get("centroids", centroids)[:earlier], centroids])
    return entries


def _gaussian(rows: Tensor) -> ClassStatistics:
    statistics = summarise(rows, "covariance")
    return statistics._replace(variances=torch.full_like(statistics.variances, _JITTER))


class Knowledge:
    """A batch has equally many samples of every stored class, and at least two."""

    def __init__(self, kept: State, batch: int, device: torch.device) -> None:
        self._gaussians: Sequence[Mixtures] = [
            Mixtures(list(unpack(kept, name, ClassStatistics)), device)
            for name in ("queries", "features")
        ]
        classes = len(kept["centroids"])
        self.per_class = max(2, round(batch / classes))
        self._labels = torch.arange(classes, device=device).repeat_interleave(self.per_class)
        self._centroids = kept["centroids"].to(device)[self._labels]

    def draw(self, random: torch.Generator) -> Recalled:
        queries, features = (g.sample(self.per_class, random) for g in self._gaussians)
        return Recalled(
            queries.flatten(0, 1), features.flatten(0, 1), self._centroids, self._labels
        )
