"""Everything that determines a run's numbers."""

import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from hidekit import naming
from hidekit.backbone.weights import ALIASES, UNTRAINED
from hidekit.errors import check_choice
from hidekit.files import digest
from hidekit.presets import PER_TASK, SCALES, adjustments
from hidekit.validation import check_range, check_together, convert, with_protocol

Scale = Literal["demo", "laptop", "paper"]
MethodName = Literal[
    "hide", "hide+", "naive", "l2p", "dualprompt", "sprompt", "sprompt++", "coda", "apg",
    "ncm", "lda", "ranpac", "ranpac-frozen", "slca", "finetune", "joint",
]  # fmt: skip
Module = Literal["prefix", "input", "lora", "adapter", "film"]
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
    compile: Literal["auto", "on", "off"] = "auto"
    scenario: Literal["class", "task", "domain"] = "class"
    recipe: Literal["standard", "fast"] = "standard"
    continues: str | None = None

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
    schedule: Literal["constant", "cosine", "quarter-cosine", "warm-cosine", "step"] = "constant"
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
    module: Module = "prefix"
    rank: int = 8
    first_epochs: int | None = None
    first_lr: float = 0.0005
    accumulate: int = 1
    routing: Literal["corrected", "latest", "frozen"] = "corrected"
    blend: bool = True

    generator_block: int = 6
    generated_prompts: int = 1
    cls_weight: float = 1.0
    conc_weight: float = 1.0
    cona_weight: float = 1.0
    attn_weight: float = 1.0
    tri_weight: float = 1.0
    distort: bool = True
    knowledge_epochs: int = 20
    knowledge_growth: int = 5
    knowledge_draws: int = 2000
    knowledge_batch: int = 512

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "method" and isinstance(value, type):
                value = naming.name_of(value)
            if not (field.name == "method" and naming.is_own(value)):
                value = convert(field.name, value, field.type)
            if isinstance(value, int | float) and not isinstance(value, bool):
                check_range(field.name, value)
            object.__setattr__(self, field.name, value)

    @property
    def prompted(self) -> bool:
        """Whether the method has a fixed prompt for each task, and HiDe-Prompt's readouts."""
        return self.method in PER_TASK

    @property
    def trains(self) -> bool:
        """Whether the method runs the backbone with gradients."""
        return self.prompted or self.method in _TRAINS or naming.is_own(self.method)

    @property
    def from_scratch(self) -> bool:
        return self.backbone in UNTRAINED

    @property
    def apg_losses(self) -> dict[str, float]:
        """The weights of APG's losses that are on. Without a generator, only the head's can be."""
        names = APG_LOSSES if self.generated_prompts else APG_LOSSES[:2]
        return {name: weight for name in names if (weight := getattr(self, f"{name}_weight"))}

    def training_settings(self) -> dict[str, Any]:
        """The settings that determine what is trained. Runs that share them share a training."""
        if not self.trains:
            return {}
        if naming.is_own(self.method):  # It may read any setting.
            later = ("method", *KEYS[KEYS.index("epochs") :])
            return {k: getattr(self, k) for k in later if getattr(self, k) != getattr(Config, k)}
        keys = TRAINING if self.prompted else ("method", *_LOOP, *_TRAINS[self.method])
        settings = {key: getattr(self, key) for key in keys}
        if self.schedule == "step":
            settings["decay_at"] = self.decay_at
        if self.accumulate > 1:
            settings["accumulate"] = self.accumulate
        if self.prompted and self.ensemble == "none":
            del settings["alpha"]
        if self.prompted and self.cr_weight == 0:
            del settings["cr_form"], settings["cr_temperature"]
        if self.prompted and self.module != "prefix":
            del settings["prompt_length"], settings["prompt_blocks"], settings["prefix"]
            settings |= {key: getattr(self, key) for key in ("module", *_SHAPED_BY[self.module])}
        if self.method == "apg":
            settings["losses"] = self.apg_losses
        if self.from_scratch:
            settings |= {"first_epochs": self.first_epochs, "first_lr": self.first_lr}
        return settings

    def readout_settings(self) -> dict[str, Any]:
        """The settings that this method reads after the backbone."""
        settings = {key: getattr(self, key) for key in _READS.get(self.method, ())}
        usual = {"scenario": "class", "recipe": "standard"}  # Unnamed, so older keys still hold.
        return settings | {k: getattr(self, k) for k in usual if getattr(self, k) != usual[k]}

    def training_key(self) -> str:
        """Equal where two configurations ask for the same training, without reading any file."""
        inputs = {key: getattr(self, key) for key in ("seed", *INPUTS)}
        inputs |= {"continues": self.continues} if self.continues else {}
        return digest(inputs, self.training_settings(), *["domains"] * (self.scenario == "domain"))

    def key(self) -> str:
        """Equal where two configurations ask for the same run, on whatever hardware."""
        return digest(self.training_key(), self.method, self.readout_settings())

    def changes(self) -> dict[str, Any]:
        """The arguments of `configure` that give this configuration."""
        given: dict[str, Any] = {"scale": self.scale}
        for keys in (*_ADJUSTING, KEYS):
            preset = asdict(configure(**given))
            given |= {key: getattr(self, key) for key in keys if getattr(self, key) != preset[key]}
        return given


KEYS = tuple(field.name for field in fields(Config))
INPUTS = KEYS[KEYS.index("data") : KEYS.index("epochs")]
TRAINING = KEYS[KEYS.index("epochs") : KEYS.index("router")]
READOUT = KEYS[KEYS.index("router") : KEYS.index("projection")]
APG_LOSSES = ("cls", "conc", "cona", "attn", "tri")

# The settings that change the preset of others, in `adjustments`.
_ADJUSTING = ("method", "data", "backbone"), ("prompt_blocks", "module", "scenario", "recipe")
_LOOP = TRAINING[: TRAINING.index("prompt_length")]
_PREFIX = ("prompt_length", "prompt_blocks", "prefix", "query")
_TRAINS = {  # Beside the loop's settings, for the methods that are not `prompted`.
    "l2p": ("prompt_length", "query", "pool_size", "top_k", "key_weight"),
    "dualprompt": (*_PREFIX, "shared_length", "shared_blocks", "key_weight"),
    "coda": (*_PREFIX, "pool_size", "orthogonality"),
    "apg": ("generator_block", "generated_prompts", *KEYS[KEYS.index("distort") :]),
    "hide+": ("module", "rank", "prompt_length", "prompt_blocks", "prefix", "ensemble", "alpha"),
    "ranpac": ("optimiser",),
    "slca": ("optimiser",),
    "finetune": ("optimiser", "train_logits"),
    "joint": ("optimiser",),
}
_SHAPED_BY = {
    "input": ("prompt_length",),
    "lora": ("prompt_blocks", "rank"),
    "adapter": ("prompt_blocks", "rank"),
    "film": ("prompt_blocks",),
}
_READS = {
    "hide": READOUT,
    "naive": READOUT,
    "sprompt": ("router", "head"),
    "sprompt++": ("router", "head"),
    "hide+": ("routing", "blend", "shrinkage"),
    "lda": ("shrinkage",),
    "ranpac": ("projection",),
    "ranpac-frozen": ("projection",),
    "slca": ("align_lr",),
}
# Any other name gives way to a file or folder of that name.
_NEVER_PATHS = ("digits", "cifar100", "dinov2-small", "sup-21k", "sup-21k-1k", *UNTRAINED)


def configure(scale: str | None = None, **settings: Any) -> Config:
    """A scale's preset with `settings` changed. Values may be text, as on the command line."""
    scale = scale or os.environ.get("HIDEKIT_SCALE") or "demo"
    check_choice("scale", scale, SCALES)
    settings = with_protocol(settings)
    for key in settings:
        check_choice("setting", key, KEYS)
    given = SCALES[scale] | settings
    given["scale"] = scale
    given = asdict(Config(**given))

    name: str = given["backbone"]
    given["backbone"] = {repo: alias for alias, repo in ALIASES.items()}.get(name, name)
    paths = "backbone", "data", "train_list", "test_list", "continues"
    given |= {key: _absolute(given[key]) for key in paths if given[key]}
    given |= {key: value for key, value in adjustments(given).items() if key not in settings}
    config = Config(**given)
    check_together(config)
    return config


def _absolute(name: str) -> str:
    """A path made absolute, so that a stored run works from any folder."""
    path = Path(name).expanduser()
    return str(path.resolve()) if name not in _NEVER_PATHS and path.exists() else name
