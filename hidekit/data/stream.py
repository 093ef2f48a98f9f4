"""A data set divided into a sequence of tasks."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from hidekit.core.files import digest
from hidekit.data import checks
from hidekit.data.images import Image


@dataclass(frozen=True)
class Task:
    """All that a method may see while it learns. Labels number the classes in arrival order."""

    index: int
    classes: range
    images: list[Image]
    labels: Tensor

    def by_class(self, features: Tensor) -> list[Tensor]:
        """The rows of `features` [N, d] that belong to each of the task's classes."""
        return [features[self.labels == label] for label in self.classes]


@dataclass(frozen=True)
class Split:
    """Images in the order of their classes' arrival, each with its label and task."""

    images: list[Image]
    labels: Tensor
    tasks: Tensor

    def __len__(self) -> int:
        return len(self.images)

    def select(self, mask: Tensor) -> "Split":
        images = [self.images[row] for row in mask.nonzero()[:, 0].tolist()]
        return Split(images, self.labels[mask], self.tasks[mask])

    @cached_property
    def digest(self) -> str:
        """A hash of the content, whatever its path."""
        keys = [image.key.hex() for image in self.images]
        return digest(keys, self.labels.tolist(), self.tasks.tolist())


@dataclass(frozen=True)
class Stream:
    """The classes in arrival order, how many each task brings, and their images.

    Where the tasks are `domains`, each brings the same class names again, under new labels.
    """

    classes: list[str]
    task_sizes: list[int]
    train: Split
    test: Split
    domains: list[str]

    def task(self, index: int) -> Task:
        split = self.train.select(self.train.tasks == index)
        return Task(index, class_ranges(self.task_sizes)[index], split.images, split.labels)

    def whole(self) -> Task:
        """Every class at once, as one task."""
        return Task(0, range(len(self.classes)), self.train.images, self.train.labels)

    def seen(self, index: int, share: float = 1) -> Split:
        """The test images of the tasks up to and including `index`.

        Before the last task, only an evenly spaced `share` of each class, from its first image on.
        """
        labels, wanted = self.test.labels, self.test.tasks <= index
        if index < len(self.task_sizes) - 1:
            place = (torch.arange(len(labels)) - torch.searchsorted(labels, labels)).double()
            wanted &= (place * share + 1e-9).floor() > ((place - 1) * share + 1e-9).floor()
        return self.test.select(wanted)

    def check_images(self) -> dict[str, Any]:
        """Decode every image once, so that none stops a run half way or spoils it unseen.

        The result is for the run's record: the test images that copy training images.
        """
        return checks.check_images(self.train.images, self.test.images)


def class_ranges(task_sizes: list[int]) -> list[range]:
    """Each task's labels."""
    ends = accumulate(task_sizes)
    return [range(end - size, end) for size, end in zip(task_sizes, ends, strict=True)]


def class_tasks(task_sizes: list[int]) -> Tensor:
    """Each label's task."""
    return torch.repeat_interleave(torch.tensor(task_sizes))
