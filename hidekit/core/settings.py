"""How a setting is declared and read, and the settings that every run has.

A setting is an annotated class attribute. Its type holds its choices or its range.
"""

import math
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from hidekit.core.errors import HidekitError, check_choice


class UpTo(NamedTuple):
    most: float
    from_zero: bool = False


Count = Annotated[int, UpTo(10**9)]
CountOrZero = Annotated[int, UpTo(10**9, from_zero=True)]
Rows = Annotated[int, UpTo(1024)]  # Of a tensor that every image of a batch receives.
Positive = Annotated[float, UpTo(1e30)]  # Beyond that, a step overflows fp32.
Weight = Annotated[float, UpTo(1e30, from_zero=True)]
Share = Annotated[float, UpTo(1)]


class Setting(NamedTuple):
    kind: Any
    default: Any


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Of these, only the precision that it resolves to is in a run's name."""

    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Input:
    """They name a run through the content of its weights and the pixels that those receive."""

    backbone: str = "sup-21k"
    architecture: str | None = None
    image_size: Annotated[int, UpTo(2048)] = 224
    normalise: Literal["native", "cifar100", "none"] = "none"
    test_crop: Share = 1.0


@dataclass(frozen=True, kw_only=True)
class Data:
    """They name a run through the content and order of the images that they select."""

    data: str = "cifar100"
    split: Literal["test", "validation"] = "test"
    train_list: str | None = None
    test_list: str | None = None
    tasks: Count = 10
    first_task: Count | None = None
    classes_per_task: Count | None = None
    train_per_class: Count | None = None
    test_per_class: Count | None = None
    shuffle_classes: bool = True
    class_order: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """They name a run by their values, where those are not the defaults."""

    scenario: Literal["class", "task", "domain"] = "class"
    recipe: Literal["standard", "fast", "released"] = "standard"
    interim_share: Share = 1.0


@dataclass(frozen=True, kw_only=True)
class Settings(Machine, Input, Data, Protocol):
    """What every run has. `config.Config` adds the settings that the methods declare."""

    scale: Literal["demo", "laptop", "overnight", "paper"] = "paper"
    method: str = "hide"
    seed: Annotated[int, UpTo(2**32 - 1, from_zero=True)] = 0
    continues: str | None = None
    own: dict[str, Any] = field(default_factory=dict, hash=False)  # Those of a user's method.

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("own", ()):
            raise AttributeError(f"There is no setting {name!r}.")
        return self.own[name]


def declared(holder: type) -> dict[str, Setting]:
    """The settings in a class. One without a type has that of its default."""
    kinds = get_type_hints(holder, include_extras=True)
    values = {k: v for base in reversed(holder.__mro__) for k, v in vars(base).items()}
    return {
        name: Setting(kinds.get(name, type(value)), value)
        for name, value in values.items()
        if not name.startswith("_")
    }


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as a setting of that `kind`, from its type or from its spelling."""
    origin, arguments, word = get_origin(kind), get_args(kind), str(value).strip()
    if origin in (Union, types.UnionType):
        return None if word.lower() == "none" else convert(key, value, arguments[0])
    if origin is Annotated:
        return _within(key, convert(key, value, arguments[0]), *arguments[1])
    if origin is Literal:
        choices = {str(choice): choice for choice in arguments}
        check_choice(key, word, choices)
        return choices[word]
    if origin is tuple:
        items = value if isinstance(value, Iterable) and word != value else word.split(",")
        items = items.tolist() if hasattr(items, "tolist") else items
        return tuple(str(item).strip() for item in items)
    if kind is bool:
        check_choice(f"{key} value", word.lower(), ("true", "false"))
        return word.lower() == "true"
    if kind is str:
        if not isinstance(value, str | Path) or not word:
            raise HidekitError(f"{key} must be a name or a path, not {value!r}.")
        return str(value)
    if kind not in (int, float):
        raise HidekitError(f"The setting {key} must be declared as a number, text or a bool.")
    try:
        return kind(word)
    except ValueError as error:
        wanted = "a whole number" if kind is int else "a number"
        raise HidekitError(f"{key} must be {wanted}, not {value!r}.") from error


def _within(key: str, value: float, most: float, from_zero: bool) -> float:
    if not (math.isfinite(value) and 0 <= value <= most and (value or from_zero)):
        least = "0 or more" if from_zero else "above 0"
        raise HidekitError(f"{key} must be {least} and at most {most}, not {value}.")
    return value
