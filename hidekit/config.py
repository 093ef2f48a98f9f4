"""Everything that determines a run's numbers."""

import math
import os
import types
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from hidekit.backbone.weights import ALIASES
from hidekit.errors import HidekitError, check_choice
from hidekit.files import digest
from hidekit.presets import SCALES, adjustments

Scale = Literal["demo", "laptop", "paper"]
MethodName = Literal[
    "hide", "naive", "l2p", "dualprompt", "sprompt", "sprompt++", "coda",
    "ncm", "lda", "ranpac", "ranpac-frozen", "slca", "finetune", "joint",
]  # fmt: skip
Router = Literal["keys", "tii", "lda", "true"]
Head = Literal["trained", "per-task", "tap", "lda"]
Statistics = Literal["covariance", "variance", "centroids"]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A run's settings, each described in docs/settings.md. The defaults are the `paper` scale."""

    scale: Scale = "paper"
    method: MethodName = "hide"
    seed: int = 0
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"

    data: str = "cifar100"
    split: Literal["test", "validation"] = "test"
    train_list: str | None = None
    test_list: str | None = None
    tasks: int = 10
    first_task: int | None = None
    classes_per_task: int | None = None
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
    schedule: Literal["constant", "cosine", "quarter-cosine", "step"] = "constant"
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

    decay_at: float = 0.9
    query: Literal["augmented", "plain"] = "augmented"
    pool_size: int = 30
    top_k: int = 5
    key_weight: float = 1.0
    shared_length: int = 5
    shared_blocks: int = 2
    orthogonality: float = 0.0
    optimiser: Literal["sgd", "adam"] = "sgd"
    train_logits: Literal["task", "seen"] = "task"

    def __post_init__(self) -> None:
        for field in fields(self):
            value = _convert(field.name, getattr(self, field.name), field.type)
            if isinstance(value, int | float) and not isinstance(value, bool):
                _check_range(field.name, value)
            object.__setattr__(self, field.name, value)

    @property
    def prompted(self) -> bool:
        """Whether the method learns one prompt for each task, and never changes it afterwards."""
        return self.method in ("hide", "naive", "sprompt", "sprompt++")

    @property
    def trains(self) -> bool:
        """Whether the method runs the backbone with gradients."""
        return self.prompted or self.method in _TRAINS

    def training_settings(self) -> dict[str, Any]:
        """The settings that determine what is trained. Runs that share them share a training."""
        if not self.trains:
            return {}
        keys = TRAINING if self.prompted else ("method", *_LOOP, *_TRAINS[self.method])
        settings = {key: getattr(self, key) for key in keys}
        if self.schedule == "step":
            settings["decay_at"] = self.decay_at
        if self.prompted and self.ensemble == "none":
            del settings["alpha"]
        if self.prompted and self.cr_weight == 0:
            del settings["cr_form"], settings["cr_temperature"]
        return settings

    def readout_settings(self) -> dict[str, Any]:
        """The settings that this method reads after the backbone."""
        return {key: getattr(self, key) for key in _READS.get(self.method, ())}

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
        for keys in (
            ("method", "data", "backbone"),
            ("prompt_blocks",),
            KEYS,
        ):  # See `adjustments`.
            preset = asdict(configure(**given))
            given |= {key: getattr(self, key) for key in keys if getattr(self, key) != preset[key]}
        return given


KEYS = tuple(field.name for field in fields(Config))
INPUTS = KEYS[KEYS.index("data") : KEYS.index("epochs")]
TRAINING = KEYS[KEYS.index("epochs") : KEYS.index("router")]
READOUT = KEYS[KEYS.index("router") : KEYS.index("projection")]

_LOOP = TRAINING[: TRAINING.index("prompt_length")]
_PREFIX = ("prompt_length", "prompt_blocks", "prefix", "query")
_TRAINS = {  # Beside the loop's settings, for the methods that keep no prompt for each task.
    "l2p": ("prompt_length", "query", "pool_size", "top_k", "key_weight"),
    "dualprompt": (*_PREFIX, "shared_length", "shared_blocks", "key_weight"),
    "coda": (*_PREFIX, "pool_size", "orthogonality"),
    "ranpac": ("optimiser",),
    "slca": ("optimiser",),
    "finetune": ("optimiser", "train_logits"),
    "joint": ("optimiser",),
}
_READS = {
    "hide": READOUT,
    "naive": READOUT,
    "sprompt": ("router", "head"),
    "sprompt++": ("router", "head"),
    "lda": ("shrinkage",),
    "ranpac": ("projection",),
    "ranpac-frozen": ("projection",),
    "slca": ("align_lr",),
}
# Any other name gives way to a file or folder of that name.
_NEVER_PATHS = ("digits", "cifar100", "dinov2-small", "sup-21k", "sup-21k-1k")


def configure(scale: str | None = None, **settings: Any) -> Config:
    """A scale's preset with `settings` changed. Values may be text, as on the command line."""
    scale = scale or os.environ.get("HIDEKIT_SCALE") or "demo"
    check_choice("scale", scale, SCALES)
    for key in settings:
        check_choice("setting", key, KEYS)
    given = SCALES[scale] | settings
    given["scale"] = scale
    given = asdict(Config(**given))

    name: str = given["backbone"]
    given["backbone"] = {repo: alias for alias, repo in ALIASES.items()}.get(name, name)
    paths = "backbone", "data", "train_list", "test_list"
    given |= {key: _absolute(given[key]) for key in paths if given[key]}
    given |= {key: value for key, value in adjustments(given).items() if key not in settings}
    config = Config(**given)
    _check_together(config)
    return config


def _check_together(config: Config) -> None:
    if config.method in ("sprompt", "sprompt++") and (
        config.router in ("tii", "lda") or config.head in ("tap", "lda")
    ):
        raise HidekitError(
            f"{config.method} keeps no class statistics, so its router is keys or true and its "
            "head trained or per-task; for the others, set method to naive."
        )
    if config.method == "l2p" and config.top_k > config.pool_size:
        raise HidekitError(f"top_k={config.top_k} exceeds pool_size={config.pool_size}.")
    if config.method == "coda" and config.pool_size < config.tasks:
        raise HidekitError(
            f"pool_size={config.pool_size} leaves no component for each of {config.tasks} tasks."
        )
    if config.method == "dualprompt" and config.shared_blocks >= config.prompt_blocks:
        raise HidekitError(
            f"shared_blocks={config.shared_blocks} leaves none of prompt_blocks="
            f"{config.prompt_blocks} for the tasks' own prompts."
        )


def _absolute(name: str) -> str:
    """A path made absolute, so that a stored run works from any folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name not in _NEVER_PATHS and path.exists() else name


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
    may_be_zero = key in (
        "seed",
        "alpha",
        "cr_weight",
        "key_weight",
        "orthogonality",
        "shared_blocks",
    )
    shares = dict.fromkeys(("alpha", "crop", "keep_patches", "shrinkage", "decay_at"), 1)
    most = (shares | {"seed": 2**32 - 1}).get(key, math.inf)
    if not (math.isfinite(value) and 0 <= value <= most and (value or may_be_zero)):
        wanted = "0 or more" if may_be_zero else "above 0"
        wanted += f" and at most {most}" if most < math.inf else ""
        raise HidekitError(f"{key} must be {wanted}, not {value}.")
