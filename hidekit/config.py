"""Everything that determines a run's numbers, and the three scales that preset it."""

import math
import os
import types
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from hidekit.backbone.weights import ALIASES
from hidekit.data import sources
from hidekit.errors import HidekitError, check_choice
from hidekit.files import digest

Scale = Literal["demo", "laptop", "paper"]
Router = Literal["keys", "tii", "lda", "true"]
Head = Literal["trained", "per-task", "tap", "lda"]
Statistics = Literal["covariance", "variance", "centroids"]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings, each described in docs/settings.md. The defaults are the `paper` scale."""

    scale: Scale = "paper"
    method: Literal["hide", "naive", "ncm", "lda", "ranpac-frozen"] = "hide"
    seed: int = 0
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"

    data: str = "cifar100"
    split: Literal["test", "validation"] = "test"
    tasks: int = 10
    first_task: int | None = None
    train_per_class: int | None = None
    test_per_class: int | None = None
    shuffle_classes: bool = True

    backbone: str = "sup-21k"
    architecture: str | None = None
    image_size: int = 224
    normalise: Literal["native", "none"] = "none"

    epochs: int = 20
    batch_size: int = 128
    lr: float = 0.005
    head_lr: float = 0.005
    schedule: Literal["constant", "cosine"] = "constant"
    crop: float = 0.3
    flip: bool = True
    keep_patches: float = 1.0
    prompt_length: int = 5
    prompt_blocks: int = 5
    prefix: Literal["output", "input"] = "output"
    ensemble: Literal["mean", "sum", "none"] = "mean"
    alpha: float = 0.1
    cr_weight: float = 0.1
    cr_form: Literal["paper", "code"] = "code"
    cr_temperature: float = 0.8

    router: Router = "tii"
    head: Head = "tap"
    statistics: Statistics = "covariance"
    tii_head: Literal["tasks", "classes", "mlp"] = "classes"
    align_steps: int = 3600
    align_samples: int = 1
    align_lr: float = 0.005
    shrinkage: float = 0.1
    projection: int = 10_000

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _convert(field.name, getattr(self, field.name), field.type)
            if isinstance(value, int | float) and not isinstance(value, bool):
                _check_range(field.name, value)
            object.__setattr__(self, field.name, value)

    @property
    def prompted(self) -> bool:
        """Whether the method learns a prompt for each task."""
        return self.method in ("hide", "naive")

    def training_settings(self) -> dict[str, Any]:
        """The settings that determine the prompts. Runs that share them share one training."""
        settings = {key: getattr(self, key) for key in TRAINING if self.prompted}
        if self.prompted and self.ensemble == "none":
            del settings["alpha"]
        if self.prompted and self.cr_weight == 0:
            del settings["cr_form"], settings["cr_temperature"]
        return settings

    def readout_settings(self) -> dict[str, Any]:
        """The settings that this method reads after the backbone."""
        frozen = {"ncm": (), "lda": ("shrinkage",), "ranpac-frozen": ("projection",)}
        return {key: getattr(self, key) for key in frozen.get(self.method, READOUT)}

    def training_key(self) -> str:
        """Equal where two configurations ask for the same training, without reading any file."""
        inputs = {key: getattr(self, key) for key in ("seed", *INPUTS)}
        return digest(inputs, self.training_settings())

    def key(self) -> str:
        """Equal where two configurations ask for the same run, on whatever hardware."""
        return digest(self.training_key(), self.method, self.readout_settings())

    def changes(self) -> dict[str, Any]:
        """The arguments of `configure` that give this configuration."""
        given: dict[str, Any] = {"scale": self.scale}
        for keys in (("method", "data", "backbone"), KEYS):  # The first three move other presets.
            preset = asdict(configure(**given))
            given |= {key: getattr(self, key) for key in keys if getattr(self, key) != preset[key]}
        return given


KEYS = tuple(field.name for field in fields(Config))
INPUTS = KEYS[KEYS.index("data") : KEYS.index("epochs")]
TRAINING = KEYS[KEYS.index("epochs") : KEYS.index("router")]
READOUT = KEYS[KEYS.index("router") : KEYS.index("projection")]

_SMALL = {
    "backbone": "dinov2-small",
    "normalise": "native",
    "lr": 0.03,
    "head_lr": 0.001,
    "schedule": "cosine",
    "crop": 0.75,
    "epochs": 2,
    "batch_size": 10,
    "align_samples": 8,
}
SCALES: dict[str, dict[str, Any]] = {
    "demo": _SMALL
    | {"data": "digits", "tasks": 5, "train_per_class": 40, "test_per_class": 20}
    | {"image_size": 56, "align_steps": 600, "align_lr": 0.1},
    "laptop": _SMALL
    | {"train_per_class": 50, "test_per_class": 20}
    | {"image_size": 84, "keep_patches": 0.5, "align_steps": 60, "align_lr": 0.4},
    "paper": {},
}
_METHODS = {"naive": {"ensemble": "none", "cr_weight": 0, "router": "keys", "head": "trained"}}
_SIZES = {("demo", "sup-21k"): 64, ("laptop", "sup-21k"): 128}
_ANY_PATCH_SIZE = 112  # Patches of 8, 14 and 16 pixels all divide it.


def configure(scale: str | None = None, **settings: Any) -> Config:
    """A scale's preset with `settings` changed. Values may be text, as on the command line."""
    scale = scale or os.environ.get("HIDEKIT_SCALE") or "demo"
    check_choice("scale", scale, SCALES)
    for key in settings:
        check_choice("setting", key, KEYS)
    given = SCALES[scale] | settings
    given["scale"] = scale
    given = asdict(Config(**given))
    preset: dict[str, Any] = dict(_METHODS.get(given["method"], {}))

    short = {repo: alias for alias, repo in ALIASES.items()}
    backbone = _absolute(short.get(given["backbone"], given["backbone"]), ALIASES)
    if scale != "paper" and backbone != _SMALL["backbone"]:
        preset["image_size"] = _SIZES.get((scale, backbone), _ANY_PATCH_SIZE)
    data = _absolute(given["data"], sources.NAMES)
    if sources.is_users_own(data):
        preset |= {"train_per_class": None, "test_per_class": None}
    preset["flip"] = data != "digits"  # A mirrored digit is no digit.
    preset = {key: value for key, value in preset.items() if key not in settings}
    given.update(preset, backbone=backbone, data=data)
    return Config(**given)


def _absolute(name: str, known: Collection[str]) -> str:
    """A path made absolute, so that a stored run works from any folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name not in known and path.exists() else name


def _convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as the field's type, from that type or from its spelling."""
    if get_origin(kind) is Literal:
        check_choice(key, value, get_args(kind))
        return value
    word = str(value).strip().lower()
    if get_origin(kind) in (Union, types.UnionType):
        return None if word == "none" else _convert(key, value, get_args(kind)[0])
    if kind is bool:
        check_choice(f"{key} value", word, ("true", "false"))
        return word == "true"
    if kind is str:
        if not isinstance(value, str | Path) or not word:
            raise HidekitError(f"{key} must be a name or a path, not {value!r}.")
        return str(value)
    try:
        return kind(word)
    except ValueError as error:
        wanted = "a whole number" if kind is int else "a number"
        raise HidekitError(f"{key} must be {wanted}, not {value!r}.") from error


def _check_range(key: str, value: float) -> None:
    may_be_zero = key in ("seed", "alpha", "cr_weight")
    shares = dict.fromkeys(("alpha", "crop", "keep_patches", "shrinkage"), 1)
    most = (shares | {"seed": 2**32 - 1}).get(key, math.inf)
    if not (math.isfinite(value) and 0 <= value <= most and (value or may_be_zero)):
        wanted = "0 or more" if may_be_zero else "above 0"
        wanted += f" and at most {most}" if most < math.inf else ""
        raise HidekitError(f"{key} must be {wanted}, not {value}.")
