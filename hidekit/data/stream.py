"""A data set divided into a sequence of tasks."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from hidekit import progress
from hidekit.config import Config
from hidekit.data import sources
from hidekit.data.folders import Classes
from hidekit.data.images import Image, in_workers
from hidekit.data.lists import split_by_lists
from hidekit.errors import HidekitError, listing
from hidekit.files import digest

_HELD_OUT = 0.2  # The share of a class that is held out where no images are set apart.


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
    """The classes in arrival order, how many each task brings, and their images."""

    classes: list[str]
    task_sizes: list[int]
    train: Split
    test: Split

    def task(self, index: int) -> Task:
        split = self.train.select(self.train.tasks == index)
        return Task(index, class_ranges(self.task_sizes)[index], split.images, split.labels)

    def whole(self) -> Task:
        """Every class at once, as one task."""
        return Task(0, range(len(self.classes)), self.train.images, self.train.labels)

    def seen(self, index: int) -> Split:
        """The test images of the tasks up to and including `index`."""
        return self.test.select(self.test.tasks <= index)

    def check_readable(self) -> None:
        """Decode every image once, so that no bad file stops a run half way."""
        problems = []
        for problem in in_workers(_problem, self.train.images + self.test.images):
            progress.advance("checking images", 0)
            problems += [problem] if problem else []
        if problems:
            raise HidekitError(" ".join(problems))


def _problem(image: Image) -> str | None:
    try:
        image.decode()
    except HidekitError as error:
        return str(error)
    return None


def class_ranges(task_sizes: list[int]) -> list[range]:
    """Each task's labels."""
    ends = accumulate(task_sizes)
    return [range(end - size, end) for size, end in zip(task_sizes, ends, strict=True)]


def class_tasks(task_sizes: list[int]) -> Tensor:
    """Each label's task."""
    return torch.repeat_interleave(torch.tensor(task_sizes))


def divide(classes: int, tasks: int, first: int | None = None) -> list[int]:
    """Classes per task: as even as possible, larger tasks first, after an optional first task."""
    if tasks > classes:
        raise HidekitError(
            f"{tasks} tasks need at least {tasks} classes, but the data has {classes}; "
            f"set tasks to {classes} or fewer."
        )
    if first is None:
        return [classes // tasks + (task < classes % tasks) for task in range(tasks)]
    if first > classes - (tasks - 1) or (tasks == 1 and first != classes):
        raise HidekitError(
            f"first_task={first} does not fit {classes} classes in {tasks} tasks: "
            "every class needs a task, and every task a class."
        )
    return [first, *divide(classes - first, tasks - 1)] if tasks > 1 else [first]


def load_stream(config: Config) -> Stream:
    """Read the data, split it, limit it and divide it into tasks."""
    parts = sources.parts(config.data)
    if len(parts) == 1:
        train, test = _read(config, config.data)
        classes, sizes = _order(config, train, config.tasks, config.first_task)
    else:
        train, test, classes, sizes = _join(config, parts)
    stream = Stream(classes, sizes, _split(train, classes, sizes), _split(test, classes, sizes))
    for index, labels in enumerate(class_ranges(sizes)):
        if index not in stream.test.tasks:
            names = listing(classes[label] for label in labels)
            raise HidekitError(
                f"Task {index + 1} has no test images, since its classes ({names}) have one image "
                "each; add images or use fewer tasks."
            )
    return stream


def _read(config: Config, data: str) -> tuple[Classes, Classes]:
    """The images to train on and those to evaluate on."""
    pool, test = sources.read(data)
    if config.train_list or config.test_list:
        pool, test = split_by_lists([pool, test or {}], config.train_list, config.test_list)
    _check_classes(pool, test)
    if test is None:
        pool, test = _hold_out(pool)
    train = {name: images[: config.train_per_class] for name, images in pool.items()}
    if config.split == "validation":
        test = {name: images[len(train[name]) :] for name, images in pool.items()}
        if not all(test.values()):  # The limit leaves some class no spare training images.
            train, test = _hold_out(train)
    return train, {name: images[: config.test_per_class] for name, images in test.items()}


def _order(
    config: Config, train: Classes, tasks: int, first: int | None
) -> tuple[list[str], list[int]]:
    """The classes in arrival order, and how many each task brings."""
    classes = sorted(train)
    if config.shuffle_classes:
        # RandomState is frozen across NumPy's versions, so a seed keeps its order.
        classes = [classes[i] for i in np.random.RandomState(config.seed).permutation(len(classes))]
    if each := config.classes_per_task:
        wanted = (first or each) + (tasks - 1) * each
        if wanted > len(classes):
            raise HidekitError(
                f"classes_per_task={each} needs {wanted} classes, but the data has {len(classes)}."
            )
        classes = classes[:wanted]
    return classes, divide(len(classes), tasks, first)


def _join(config: Config, parts: list[str]) -> tuple[Classes, Classes, list[str], list[int]]:
    """One task from each data set, in their given order, with classes named `<set>/<class>`."""
    if len(set(parts)) < len(parts):
        raise HidekitError(f"{config.data} names a data set twice.")
    if config.tasks != len(parts) or config.first_task or config.train_list or config.test_list:
        raise HidekitError(
            f"{config.data} has one task for each of its {len(parts)} data sets; "
            "leave tasks, first_task and the lists unset."
        )
    train: Classes = {}
    test: Classes = {}
    sizes = []
    for part in parts:
        own_train, own_test = _read(config, part)
        names, (size,) = _order(config, own_train, 1, None)
        train |= {f"{part}/{name}": own_train[name] for name in names}
        test |= {f"{part}/{name}": own_test[name] for name in names}
        sizes.append(size)
    return train, test, list(train), sizes


def _check_classes(train: Classes, test: Classes | None) -> None:
    names = sorted({*train, *(test or {})})
    splits = {"images": train} if test is None else {"training images": train, "test images": test}
    problems = [
        f"These classes have no {kind}: {listing(empty, most=100)}."
        for kind, split in splits.items()
        if (empty := [name for name in names if not split.get(name)])
    ]
    if len(names) < 2:
        problems.append(f"At least two classes are needed, but there is only {listing(names)}.")
    if problems:
        raise HidekitError(" ".join(problems))


def _hold_out(classes: Classes) -> tuple[Classes, Classes]:
    """Hold out a fifth of each class, the same for every seed. A lone image is kept to train on."""
    kept, held = {}, {}
    for name, images in classes.items():
        count = max(1, round(_HELD_OUT * len(images))) if len(images) > 1 else 0
        chosen = set(np.random.RandomState(0).permutation(len(images))[:count].tolist())
        kept[name] = [image for row, image in enumerate(images) if row not in chosen]
        held[name] = [image for row, image in enumerate(images) if row in chosen]
    return kept, held


def _split(images: Classes, classes: list[str], task_sizes: list[int]) -> Split:
    labels = torch.repeat_interleave(torch.tensor([len(images[name]) for name in classes]))
    ordered = [image for name in classes for image in images[name]]
    return Split(ordered, labels, class_tasks(task_sizes)[labels])
