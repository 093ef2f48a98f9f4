"""How a setting is declared and checked, and the settings that every run has.

A setting is a dataclass field. Its type holds its choices or its range.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    Self,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import Field, TypeAdapter, ValidationError

from hidekit.core.errors import HidekitError, check_choice

Count = Annotated[int, Field(gt=0, le=10**9)]
CountOrZero = Annotated[int, Field(ge=0, le=10**9)]
Rows = Annotated[int, Field(gt=0, le=1024)]  # Of a tensor that every image of a batch receives.
# Beyond 1e30, a step overflows fp32.
Positive = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]
Share = Annotated[float, Field(gt=0, le=1)]

T = TypeVar("T")
Readout = Annotated[T, "readout"]
"""Marks a setting that no training reads, so that changing it can reuse stored prompts."""

_WANTED = {  # By pydantic's name for the fault.
    "int_parsing": "a whole number",
    "float_parsing": "a number",
    "finite_number": "a finite number",
    "bool_parsing": "true or false",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "{ge:g} or more",
    "less_than_equal": "at most {le}",
}


class Setting(NamedTuple):
    kind: Any
    default: Any
    readout: bool = False

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()


@dataclass(frozen=True, kw_only=True)
class Input:
    """The backbone, and how images are prepared for it."""

    backbone: str = "sup-21k"
    architecture: str | None = None
    image_size: Annotated[int, Field(gt=0, le=2048)] = 224
    normalise: Literal["native", "cifar100", "none"] = "none"
    test_crop: Share = 1.0


@dataclass(frozen=True, kw_only=True)
class Data:
    """Which images a run uses, and how they are divided into tasks."""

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
class Common(Input, Data):
    """The settings that every run has, whatever its method."""

    scenario: Literal["class", "task", "domain"] = "class"
    recipe: Literal["standard", "fast", "released"] = "standard"
    interim_share: Share = 1.0
    scale: Literal["demo", "laptop", "overnight", "paper"] = "paper"
    method: str = "hide"
    seed: Annotated[int, Field(ge=0, le=2**32 - 1)] = 0
    continues: str | None = None
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    compile: Literal["auto", "on", "off"] = "auto"


@dataclass(frozen=True, kw_only=True)
class Settings(Common):
    """All of a run's settings. Those of its method are read as attributes too."""

    of_method: dict[str, Any] = field(default_factory=dict, hash=False)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("of_method", ()):
            raise AttributeError(f"There is no setting {name!r}.")
        return self.of_method[name]

    def as_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in declared(Common)} | self.of_method

    def replace(self, **changes: Any) -> Self:
        """A copy with these values. Nothing is checked, and no default follows them."""
        common = {name: changes.pop(name) for name in declared(Common) if name in changes}
        return replace(self, **common, of_method=self.of_method | changes)


def declared(holder: type) -> dict[str, Setting]:
    """The settings in a class, by name. One without a type has that of its default."""
    kinds, bare_kinds = _type_hints(holder)
    settings = {}
    for base in reversed(holder.__mro__):
        for name, default in vars(base).items():
            if name.startswith("_") or callable(getattr(base, name)):
                continue
            kind = kinds.get(name, type(default))
            readout = "readout" in getattr(kind, "__metadata__", ())
            if get_origin(bare_kinds.get(name)) is Literal:
                kind = bare_kinds[name]
            settings[name] = Setting(kind, default, readout)
    return settings


def convert(key: str, value: Any, setting: Setting) -> Any:
    """`value` as that setting's type. It may be spelled out, as on the command line."""
    kind, text = setting.kind, str(value).strip()
    if text.lower() == "none" and NoneType in get_args(kind):
        return None
    if setting.choices:
        check_choice(key, text, setting.choices)
    if kind == tuple[str, ...] | None:
        several = isinstance(value, Iterable) and not isinstance(value, str)
        items = value.tolist() if hasattr(value, "tolist") else value
        return tuple(str(item).strip() for item in (items if several else text.split(",")))
    if kind in (str, str | None):
        if not isinstance(value, str | Path) or not text:
            raise HidekitError(f"{key} must be a name or a path, not {value!r}.")
        return str(value)
    try:
        return _adapter(kind).validate_python(text)
    except ValidationError as error:
        fault = error.errors()[0]
        wanted = _WANTED.get(fault["type"], "declared as a number, text or a bool")
        raise HidekitError(
            f"{key} must be {wanted.format(**fault.get('ctx', {}))}, not {value!r}."
        ) from None


@cache
def _type_hints(holder: type) -> tuple[dict[str, Any], dict[str, Any]]:
    return get_type_hints(holder, include_extras=True), get_type_hints(holder)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind | None, config={"arbitrary_types_allowed": True})
