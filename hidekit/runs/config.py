"""From what the user gave to all of a run's settings."""

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hidekit.backbone.weights import ALIASES, UNTRAINED
from hidekit.core.errors import HidekitError, check_choice, listing
from hidekit.core.files import digest
from hidekit.core.settings import Common, Data, Input, Setting, Settings, convert, declared
from hidekit.data import arrays
from hidekit.methods import METHODS, method_class, method_name
from hidekit.methods.base import Method, without
from hidekit.methods.presets import SCALES, Situation, Values, common_settings
from hidekit.runs import naming

COMMON = declared(Common)
# Where several methods have a setting, this is the first one's.
_OF_METHODS: dict[str, Setting] = {}
for _method in METHODS.values():
    _OF_METHODS |= without(_method.declared_settings(), *_OF_METHODS)
KEYS = (*COMMON, *_OF_METHODS)
PATHS = "backbone", "data", "train_list", "test_list", "continues"
# Any other name gives way to a file or folder of that name.
_NEVER_PATHS = ("digits", "cifar100", "dinov2-small", "sup-21k", "sup-21k-1k", *UNTRAINED)


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """A run's settings, each described in docs/settings.md. `configure` makes and checks one."""

    given: Values = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_values(cls, values: Values, given: Values) -> "Config":
        common = {key: value for key, value in values.items() if key in COMMON}
        if common.get("class_order"):  # JSON has no tuples.
            common["class_order"] = tuple(common["class_order"])
        return cls(**common, of_method=without(values, *COMMON), given=given)

    def __getattr__(self, name: str) -> Any:
        """A setting that only other methods read has its plain default."""
        if name in _OF_METHODS:
            return self.of_method.get(name, _OF_METHODS[name].default)
        return super().__getattr__(name)

    @property
    def method_class(self) -> type[Method]:
        return method_class(self.method)

    @property
    def users_settings(self) -> Values:
        """Those that a user's class declares, and hidekit does not know."""
        return without(self.of_method, *KEYS)

    def as_record(self) -> Values:
        return {"config": self.as_dict(), "given": self.given}

    def training_key(self) -> str:
        """Equal where two configurations ask for the same training, without reading any file."""
        names = "seed", "continues", *declared(Data), *declared(Input)
        inputs = {key: getattr(self, key) for key in names}
        return digest(inputs, self.scenario == "domain", naming.training(self))

    def key(self) -> str:
        """Equal where two configurations ask for the same run, on whatever hardware."""
        return digest(self.training_key(), self.method, naming.readout(self))

    def changes(self, *, unread: bool = True) -> Values:
        """The arguments of `configure` that give this configuration.

        They are what the user gave, with or without the `unread`, and whatever else differs from
        today's defaults, as it may in a run that an earlier version made.
        """
        method, values = self.method_class, self.as_dict()
        known = COMMON | _OF_METHODS | method.declared_settings()
        given = {"scale": self.scale} | self.given
        if self.method != Common.method:
            given["method"] = self.method
        given = {key: values.get(key, value) for key, value in given.items() if key in known}
        if not unread:
            given = {key: value for key, value in given.items() if not _is_unread(method, key)}
        values = {k: v for k, v in values.items() if k in known and not _is_unread(method, k)}

        wanted = resolve(given | values)
        if resolve(given) == wanted:
            return given
        needed = given | values
        for key in without(values, *given):
            if resolve(without(needed, key)).as_dict() == wanted.as_dict():
                del needed[key]
        return needed


def configure(scale: str | None = None, **settings: Any) -> Config:
    """A scale's defaults, overruled by `settings`. Values may be text, as on the command line."""
    scale = scale or os.environ.get("HIDEKIT_SCALE") or "demo"
    check_choice("scale", scale, SCALES)
    config = resolve({"scale": scale} | with_protocol(settings))
    _check_recipe_and_backbone(config)
    config.method_class.check_settings(config)
    return config


def _check_recipe_and_backbone(config: Config) -> None:
    """Refuse what only other methods can do, and name those."""
    if config.recipe not in config.method_class.recipes:
        able = [name for name, method in METHODS.items() if config.recipe in method.recipes]
        raise HidekitError(
            f"Only {listing(able)} has a {config.recipe} recipe; {config.method} takes the others."
        )
    if config.backbone in UNTRAINED and "first_epochs" not in config.of_method:
        able = [name for name, method in METHODS.items() if not _is_unread(method, "first_epochs")]
        raise HidekitError(
            f"{config.method} needs pretrained weights, which {config.backbone} lacks; "
            f"choose from: {listing(able)}."
        )


def resolve(settings: Values, use_tuning: bool = True) -> Config:
    """Check what was given, find the situation, and let the method fill in the rest."""
    name = method_name(settings.get("method", Common.method))
    method, given = method_class(name), dict(settings)
    if "method" in given:
        given["method"] = name
    if arrays.is_in_memory(given.get("data")):
        given["data"] = arrays.save(given["data"])
    given = converted(given, method)
    if backbone := given.get("backbone"):
        given["backbone"] = {repo: alias for alias, repo in ALIASES.items()}.get(backbone, backbone)
    given |= {key: absolute(given[key]) for key in PATHS if given.get(key)}

    chosen = {key: value for key, value in given.items() if key in COMMON}
    common = common_settings(method.common_defaults | chosen | {"method": name})
    values = common.as_dict() | method.resolve_settings(Situation(common, use_tuning), given)
    # A user's method that extends none of hidekit's may read any setting that it is given.
    values |= {key: value for key, value in given.items() if not _is_unread(method, key)}
    return Config.from_values(values, given)


def converted(settings: Values, method: type[Method]) -> Values:
    """Each value as its setting's type. A mistyped name or value is refused."""
    known = COMMON | _OF_METHODS | method.declared_settings()
    for key in settings:
        check_choice("setting", key, known)
    return {key: convert(key, value, known[key]) for key, value in settings.items()}


def untuned_rates(method: str | type, backbone: str) -> tuple[float, float]:
    """The `lr` and `head_lr` that a method's tries surround at `laptop` scale."""
    config = resolve({"scale": "laptop", "method": method, "backbone": backbone}, use_tuning=False)
    return config.lr, config.head_lr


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
        if names and all(_is_unread(method_class(name), key) for name in names):
            readers = [name for name, method in METHODS.items() if not _is_unread(method, key)]
            warnings.warn(
                f"{key} has no effect on {listing(names)}; it is read by {listing(readers, 20)}.",
                stacklevel=depth,
            )


def _is_unread(method: type[Method], key: str) -> bool:
    if method.shipped_base() is Method or key not in _OF_METHODS:
        return False
    return key not in method.declared_settings()
