"""From a scale and some changes to all of a run's settings."""

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hidekit.backbone.weights import ALIASES, UNTRAINED
from hidekit.core.errors import HidekitError, check_choice, listing
from hidekit.core.files import digest
from hidekit.core.settings import Data, Input, Setting, Settings, convert, declared
from hidekit.data import arrays
from hidekit.methods import METHODS, method_class, method_name, naming
from hidekit.methods.base import Method
from hidekit.methods.presets import INPUTS, SCALES, Values, holds, of_stream

# A setting that a method does not read has the default of the first method that does.
_OF_METHODS: dict[str, Setting] = {}
for _method in METHODS.values():
    _OF_METHODS |= {k: v for k, v in _method.declared_settings().items() if k not in _OF_METHODS}
_ALL = declared(Settings) | _OF_METHODS
KEYS = tuple(_ALL)
PATHS = "backbone", "data", "train_list", "test_list", "continues"
# Any other name gives way to a file or folder of that name.
_NEVER_PATHS = ("digits", "cifar100", "dinov2-small", "sup-21k", "sup-21k-1k", *UNTRAINED)

_fields = [(key, *setting) for key, setting in _OF_METHODS.items()]
if TYPE_CHECKING:
    _Every = Settings
else:
    _Every = make_dataclass("_Every", _fields, bases=(Settings,), frozen=True, kw_only=True)


@dataclass(frozen=True, kw_only=True)
class Config(_Every):
    """A run's settings, each described in docs/settings.md. `configure` makes and checks one."""

    def __post_init__(self) -> None:
        if isinstance(self.class_order, list):  # As a record has it.
            object.__setattr__(self, "class_order", tuple(self.class_order))

    @property
    def method_class(self) -> type[Method]:
        return method_class(self.method)

    def training_key(self) -> str:
        """Equal where two configurations ask for the same training, without reading any file."""
        names = "seed", "continues", *declared(Data), *declared(Input)
        inputs = {key: getattr(self, key) for key in names}
        return digest(inputs, self.scenario == "domain", naming.training(self.method_class, self))

    def key(self) -> str:
        """Equal where two configurations ask for the same run, on whatever hardware."""
        return digest(self.training_key(), self.method, naming.readout(self.method_class, self))

    def changes(self, *, unread: bool = True) -> Values:
        """The arguments of `configure` that give this configuration, or all of it that is read."""
        given: Values = {"scale": self.scale}
        mine, method = asdict(self) | self.own, self.method_class
        # Those on which recipes depend come first, so that no value of a recipe's is named.
        conditions = " ".join(key for recipes in method.all_recipes() for key in recipes)
        first = "method", "data", "backbone", "recipe", "scenario"
        preset = _resolve(given)
        for key in dict.fromkeys([*first, *re.findall(r"(\w+)!?=", conditions), *KEYS, *self.own]):
            if mine[key] != preset[key] and (unread or not _unread(method, key)):
                given[key] = mine[key]
                preset = _resolve(given)
        return given


def configure(scale: str | None = None, **settings: Any) -> Config:
    """A scale's preset with `settings` changed. Values may be text, as on the command line."""
    scale = scale or os.environ.get("HIDEKIT_SCALE") or "demo"
    check_choice("scale", scale, SCALES)
    values = _resolve(with_protocol(settings) | {"scale": scale})
    own = {key: values.pop(key) for key in list(values) if key not in KEYS}
    config = Config(**values, own=own)
    config.method_class.check_settings(config)
    return config


def converted(settings: Values, method: type[Method]) -> Values:
    """Each value as its setting's type. A mistyped name or value is refused."""
    kinds = _ALL | method.declared_settings()
    for key in settings:
        check_choice("setting", key, kinds)
    return {key: convert(key, value, kinds[key].kind) for key, value in settings.items()}


def untuned_rates(method: str, backbone: str) -> tuple[float, float]:
    """The `lr` and `head_lr` that a method's tries surround at `laptop` scale."""
    values = _resolve({"scale": "laptop", "method": method, "backbone": backbone}, tuned=False)
    return values["lr"], values["head_lr"]


def _resolve(settings: Values, tuned: bool = True) -> Values:
    given = SCALES[settings["scale"]] | settings
    given["method"] = method_name(given.get("method", Settings.method))
    if arrays.is_in_memory(given.get("data")):
        given["data"] = arrays.save(given["data"])
    method = method_class(given["method"])
    given = converted(given, method)
    if backbone := given.get("backbone"):
        given["backbone"] = {repo: alias for alias, repo in ALIASES.items()}.get(backbone, backbone)
    given |= {key: absolute(given[key]) for key in PATHS if given.get(key)}

    kinds = _ALL | method.declared_settings()
    values = {key: setting.default for key, setting in kinds.items()} | given
    fixed = {key: given[key] for key in settings}
    values |= of_stream(values["data"], values["scenario"]) | fixed
    for recipes in (INPUTS, *method.all_recipes()):
        for conditions, recipe in recipes.items():
            if all(holds(c, values) and (tuned or c != "tuned") for c in conditions.split()):
                for key, value in recipe.items():
                    check_choice("setting", key, kinds)
                    value = value(values) if callable(value) else value
                    values[key] = fixed.get(key, convert(key, value, kinds[key].kind))
    return values


def absolute(name: str | Path) -> str:
    """A path made absolute, so that a stored run works from any folder."""
    path = Path(name).expanduser()
    return str(path.resolve() if name not in _NEVER_PATHS and path.exists() else name)


def with_protocol(settings: Values) -> Values:
    """`protocol="B50-T10"` stands for a first task of 50 classes and 10 more tasks."""
    rest = dict(settings)
    if (protocol := rest.pop("protocol", None)) is None:
        return rest
    if not (match := re.fullmatch(r"B(\d+)-T([1-9]\d*)", str(protocol).strip().upper())):
        raise HidekitError(f"protocol must be like B50-T10 or B0-T5, not {protocol!r}.")
    if "tasks" in rest or "first_task" in rest:
        raise HidekitError("protocol sets tasks and first_task; give it or them, not both.")
    base, later = map(int, match.groups())
    return rest | {"first_task": base or None, "tasks": later + bool(base)}


def warn_of_unread(keys: Iterable[str], methods: Iterable[str], depth: int = 3) -> None:
    """Name each of the settings that none of `methods` reads, and the methods that do."""
    names = list(dict.fromkeys(methods))
    for key in keys:
        if names and all(_unread(method_class(name), key) for name in names):
            readers = [name for name, method in METHODS.items() if not _unread(method, key)]
            warnings.warn(
                f"{key} has no effect on {listing(names)}; it is read by {listing(readers, 20)}.",
                stacklevel=depth,
            )


def _unread(method: type[Method], key: str) -> bool:
    """A user's method that varies none of hidekit's may read any setting."""
    others = _OF_METHODS.keys() - method.declared_settings().keys()
    return naming.shipped_base(method) is not Method and key in others
