"""From a data set to a stream: splitting it, limiting it, and dividing it into tasks."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from hidekit.core.errors import HidekitError, listing
from hidekit.core.settings import Settings
from hidekit.data import sources
from hidekit.data.checks import unreadable
from hidekit.data.folders import Classes
from hidekit.data.lists import split_by_lists
from hidekit.data.stream import Split, Stream, class_ranges, class_tasks

Reader = Callable[[str, bool], tuple[Classes, Classes | None]]
_HELD_OUT = 0.2  # The share of a class that is held out where no images are set apart.


def divide(classes: int, tasks: int, first: int | None = None) -> list[int]:
    """Classes per task: as even as possible, larger tasks first, after an optional first task."""
    if tasks > classes:
        raise HidekitError(_too_many(tasks, classes))
    if first is None:
        size, larger = divmod(classes, tasks)
        return [size + 1] * larger + [size] * (tasks - larger)
    if first > classes - (tasks - 1) or (tasks == 1 and first != classes):
        raise HidekitError(
            f"first_task={first} does not fit {classes} classes in {tasks} tasks: "
            "every class needs a task, and every task a class."
        )
    return [first, *divide(classes - first, tasks - 1)] if tasks > 1 else [first]


def _too_many(tasks: int, classes: int) -> str:
    return (
        f"{tasks} tasks need at least {tasks} classes, but the data has {classes}; "
        f"set tasks to {classes} or fewer."
    )


def load_stream(config: Settings, read: Reader = sources.read) -> Stream:
    """Read the data, split it, limit it and divide it into tasks."""
    parts = sources.parts(config.data)
    domains: list[str] = []
    if len(parts) > 1:
        train, test, classes, sizes = _join(config, parts, read)
    elif config.scenario == "domain":
        train, test = _read(config, config.data, read)
        domains, shared = _order_domains(config, train)
        classes = [f"{domain}/{name}" for domain in domains for name in shared]
        sizes = [len(shared)] * len(domains)
    else:
        train, test = _read(config, config.data, read)
        classes, sizes = _order(config, train, config.tasks, config.first_task)
    splits = _split(train, classes, sizes), _split(test, classes, sizes)
    stream = Stream(shared * len(domains) if domains else classes, sizes, *splits, domains)
    for index, labels in enumerate(class_ranges(sizes)):
        if index not in stream.test.tasks:
            names = listing(classes[label] for label in labels)
            raise HidekitError(
                f"Task {index + 1} has no test images, since its classes ({names}) have one image "
                "each; add images or use fewer tasks."
            )
    return stream


def _read(config: Settings, data: str, read: Reader) -> tuple[Classes, Classes]:
    """The images to train on and those to evaluate on."""
    pool, test = read(data, config.scenario == "domain")
    if config.train_list or config.test_list:
        pool, test = split_by_lists([pool, test or {}], config.train_list, config.test_list)
    tasks = config.tasks if data == config.data else 1  # Each of several data sets is one task.
    _check_classes(pool, test, tasks, fewest=1 if config.continues else 2)
    if test is None:
        pool, test = _hold_out(pool)
    train = {name: images[: config.train_per_class] for name, images in pool.items()}
    if config.split == "validation":
        test = {name: images[len(train[name]) :] for name, images in pool.items()}
        if not all(test.values()):  # The limit leaves some class no spare training images.
            train, test = _hold_out(train)
    return train, {name: images[: config.test_per_class] for name, images in test.items()}


def _order(
    config: Settings, train: Iterable[str], tasks: int, first: int | None
) -> tuple[list[str], list[int]]:
    """The classes in arrival order, and how many each task brings."""
    classes = _given_order(config, train) if config.class_order else _shuffled(config, train)
    if each := config.classes_per_task:
        wanted = (first or each) + (tasks - 1) * each
        if wanted > len(classes):
            raise HidekitError(
                f"classes_per_task={each} needs {wanted} classes, but the data has {len(classes)}."
            )
        classes = classes[:wanted]
    return classes, divide(len(classes), tasks, first)


def _order_domains(config: Settings, train: Classes) -> tuple[list[str], list[str]]:
    """The domains in arrival order, and the classes that each of them has."""
    domains = {name.split("/")[0] for name in train}
    classes = {name.split("/")[1] for name in train}
    if absent := sorted({f"{d}/{c}" for d in domains for c in classes} - set(train)):
        raise HidekitError(
            f"Every domain needs every class, but these lack: {listing(absent, 100)}."
        )
    if config.tasks != len(domains) or config.first_task:
        raise HidekitError(
            f"{config.data} has one task for each of its {len(domains)} domains; "
            "leave tasks and first_task unset."
        )
    return _shuffled(config, domains), _order(config, classes, 1, None)[0]


def _given_order(config: Settings, names: Iterable[str]) -> list[str]:
    """The classes that `class_order` lists, by name or by position among the sorted names."""
    ordered, given = _sorted(config, names), config.class_order or ()
    if set(given).issubset(ordered) or not all(map(str.isdecimal, given)):
        known = {name: name for name in ordered}
    else:
        known = {str(position): name for position, name in enumerate(ordered)}
    if unknown := [name for name in given if name not in known]:
        raise HidekitError(
            f"class_order has {listing(unknown)}; choose from: {listing(known, 20)}."
        )
    if twice := {name for name in given if given.count(name) > 1}:
        raise HidekitError(f"class_order has {listing(sorted(twice))} twice.")
    return [known[name] for name in given]


def _sorted(config: Settings, names: Iterable[str]) -> list[str]:
    """By name, except that an array's labels are numbers."""
    ordered = sorted(names)
    numbers = config.data.endswith(".npz") and all(map(str.isdecimal, ordered))
    return sorted(ordered, key=int) if numbers else ordered


def _shuffled(config: Settings, names: Iterable[str]) -> list[str]:
    ordered = _sorted(config, names)
    # RandomState is frozen across NumPy's versions, so a seed keeps its order.
    order = np.random.RandomState(config.seed).permutation(len(ordered))
    return [ordered[index] for index in order] if config.shuffle_classes else ordered


def _join(
    config: Settings, parts: list[str], read: Reader
) -> tuple[Classes, Classes, list[str], list[int]]:
    """One task from each data set, in their given order, with classes named `<set>/<class>`."""
    if config.class_order:
        raise HidekitError(f"{config.data} has a task for each data set; leave class_order unset.")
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
        part_train, part_test = _read(config, part, read)
        names, (size,) = _order(config, part_train, 1, None)
        train |= {f"{part}/{name}": part_train[name] for name in names}
        test |= {f"{part}/{name}": part_test[name] for name in names}
        sizes.append(size)
    return train, test, list(train), sizes


def _check_classes(train: Classes, test: Classes | None, tasks: int, fewest: int) -> None:
    """One message names every fault, so that a user can mend them all at once."""
    names = sorted({*train, *(test or {})})
    splits = {"images": train} if test is None else {"training images": train, "test images": test}
    problems = [
        f"These classes have no {kind}: {listing(empty, most=100)}."
        for kind, split in splits.items()
        if (empty := [name for name in names if not split.get(name)])
    ]
    if len(names) < fewest:
        problems.append(f"At least two classes are needed, but there is only {listing(names)}.")
    elif tasks > len(names):
        problems.append(_too_many(tasks, len(names)))
    if problems:
        images = [image for split in splits.values() for each in split.values() for image in each]
        raise HidekitError(" ".join(problems + unreadable(images)))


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
