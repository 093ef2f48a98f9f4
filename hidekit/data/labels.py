"""From the labels of arrays and torch data sets to the names of classes."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sized
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from hidekit.core.errors import HidekitError, listing

Label = int | str
Names = dict[int, str]
_ADVICE = "give it `classes` that name the labels that it returns"


def named_items(data: Any, split: str) -> Iterator[tuple[Any, str]]:
    """Each picture of a `Dataset`, or of a pair of images and labels, with its class's name."""
    kinds = set()  # Whether an item's class has a name, or only its label.
    names = _ClassNames()
    for row, item in enumerate(_items(data)):
        where = f"Item {row} of {split}"
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise HidekitError(f"{where} is not a pair of an image and one label.")
        label = _label(item[1], where)
        name = label if isinstance(label, str) else names.name(data, row, label)
        kinds.add(name is None)
        if len(kinds) > 1:
            raise HidekitError(
                f"Some labels of {split} have class names, and others are only numbers; "
                "name all of them or none."
            )
        yield item[0], str(label if name is None else name)


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, tuple):
        images, labels = (part.to_numpy() if hasattr(part, "iloc") else part for part in data)
        if len(images) != len(labels):
            raise HidekitError(f"There are {len(images)} images but {len(labels)} labels.")
        return zip(images, labels, strict=True)
    if isinstance(data, IterableDataset) or not isinstance(data, Sized):
        return iter(data)
    return (data[row] for row in range(len(data)))  # type: ignore[index]


def _label(given: Any, where: str) -> Label:
    values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
    if values.size != 1:
        raise HidekitError(f"{where} is not a pair of an image and one label.")
    label = values.item()
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if isinstance(label, int) and label >= 0:
        return label
    if isinstance(label, float) and label >= 0 and label.is_integer():
        return int(label)
    if isinstance(label, Real) or label is None or str(label).strip() in ("", "<NA>", "NaT"):
        raise HidekitError(
            f"{where} has the label {label!r}, which may mean that it has none. Leave such "
            "images out, and label the others with names or with whole numbers from 0."
        )
    return str(label)


class _ClassNames:
    """Finds the data set that an item came from, and reads each one's class names once."""

    def __init__(self) -> None:
        self._names: dict[int, Names] = {}

    def name(self, data: Any, row: int, label: int) -> str | None:
        """The class of item `row`, to which `data` gave `label`; None if nothing names it."""
        if id(data) not in self._names:
            self._names[id(data)] = _stated_names(data)
        if names := self._names[id(data)]:
            if label not in names:
                raise HidekitError(
                    f"The data set has the label {label}, but names only {listing(names, 12)}."
                )
            return names[label]
        if not any(map(_states_names, _inside(data))):
            return None
        inner, inner_row = _origin(data, row)
        if type(data) not in (Subset, ConcatDataset) and int(inner[inner_row][1]) != label:
            raise HidekitError(
                f"{type(data).__name__} changes the labels of the data set in it, so that one's "
                f"class names do not fit; {_ADVICE}."
            )
        return self.name(inner, inner_row, label)


def _inside(data: Any) -> Iterator[Any]:
    """The data sets that `data` wraps, at any depth."""
    if isinstance(data, ConcatDataset):
        parts = data.datasets
    else:
        parts = [data.dataset] if hasattr(data, "dataset") else []
    for part in parts:
        yield part
        yield from _inside(part)


def _origin(wrapper: Any, row: int) -> tuple[Any, int]:
    """The data set in `wrapper` that holds its item `row`, and the item's row there."""
    if isinstance(wrapper, ConcatDataset):
        part = bisect_right(wrapper.cumulative_sizes, row)
        return wrapper.datasets[part], row - [0, *wrapper.cumulative_sizes][part]
    if isinstance(wrapper, Subset):
        return wrapper.dataset, int(wrapper.indices[row])
    if not isinstance(wrapper, Sized) or len(wrapper) != len(wrapper.dataset):  # type: ignore[attr-defined]
        raise HidekitError(
            f"{type(wrapper).__name__} may or may not keep the labels of the data set in it; "
            f"{_ADVICE}."
        )
    return wrapper.dataset, row  # type: ignore[attr-defined]


def _states_names(data: Any) -> bool:
    return any(isinstance(getattr(data, key, None), Sized) for key in ("classes", "class_to_idx"))


def _stated_names(data: Any) -> Names:
    """By label, from the data set's own `classes` and `class_to_idx`."""
    classes = getattr(data, "classes", None)
    if isinstance(classes, Mapping):
        names = {label: str(name) for label, name in classes.items()}
    elif isinstance(classes, Sized):
        names = dict(enumerate(map(str, _as_list(classes))))
    else:
        names = {}
    mapping = getattr(data, "class_to_idx", None) or {}
    disputed = [name for label, name in names.items() if mapping.get(name, label) != label]
    twice = [name for name, count in Counter(names.values()).items() if count > 1]
    if twice:
        raise HidekitError(f"Several classes are called {listing(twice)}; give each its own name.")
    if disputed and not _folders_agree(data, mapping):
        raise HidekitError(
            f"The data set's classes and class_to_idx give different labels to {listing(disputed)}"
            "; make them agree."
        )
    if disputed or not names:
        names = _inverted(mapping)
    if names and _changes_labels(getattr(data, "target_transform", None), names):
        raise HidekitError(
            "The data set's target_transform changes the labels, so its class names may not fit "
            "them; remove it, or let it return each class's name. class_order sets the order."
        )
    return names


def _as_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _inverted(mapping: Mapping[str, int]) -> Names:
    """Folders that share a label are one class, with all their names."""
    groups: dict[int, list[str]] = {}
    for name, label in mapping.items():
        groups.setdefault(label, []).append(str(name))
    return {label: "+".join(names) for label, names in groups.items()}


def _folders_agree(data: Any, mapping: Mapping[str, int]) -> bool:
    """Whether each file of an `ImageFolder` has the label that `mapping` gives its folder."""
    if not (hasattr(data, "samples") and hasattr(data, "root")):
        return False
    root = Path(data.root)
    return all(
        Path(path).is_relative_to(root)
        and mapping.get(Path(path).relative_to(root).parts[0]) == label
        for path, label in data.samples
    )


def _changes_labels(transform: Any, names: Names) -> bool:
    try:
        return transform is not None and any(int(transform(label)) != label for label in names)
    except (LookupError, TypeError, ValueError):  # It is made for some of the labels only.
        return True
