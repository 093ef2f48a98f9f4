"""The recipes: what a scale sets, and what a method, a data set or a backbone then changes."""

from typing import Any

from hidekit.backbone.weights import UNTRAINED
from hidekit.data import sources

Settings = dict[str, Any]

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
    "query": "plain",
    "optimiser": "adam",  # SGD ruins DINOv2's patch embedding before other layers have moved.
}
SCALES: dict[str, Settings] = {
    "demo": _SMALL
    | {"data": "digits", "tasks": 5, "train_per_class": 40, "test_per_class": 20}
    | {"image_size": 56, "align_steps": 600, "align_lr": 0.1},
    "laptop": _SMALL
    | {"train_per_class": 50, "test_per_class": 20}
    | {"image_size": 84, "keep_patches": 0.5, "align_steps": 60, "align_lr": 0.4},
    "paper": {},
}

_NAIVE = {"ensemble": "none", "cr_weight": 0, "router": "keys", "head": "trained"}
_EVERY_SCALE: dict[str, Settings] = {
    "hide+": {
        "module": "lora",
        "lr": 0.001,
        "schedule": "cosine",
        "cr_weight": 0,
        "shrinkage": 0.3,
    },
    "naive": _NAIVE,
    "sprompt": _NAIVE | {"head": "per-task"},
    "sprompt++": _NAIVE,
    "l2p": {"key_weight": 0.1},
    "coda": {"pool_size": 100, "prompt_length": 4},
    "slca": {"align_lr": 0.01},
    "apg": {"schedule": "warm-cosine", "normalise": "native"},
}
_PUBLISHED: dict[str, Settings] = {
    "dualprompt": {"prompt_length": 20},
    "sprompt": {"prompt_length": 20},
    "sprompt++": {"prompt_length": 20},
    "coda": {"lr": 0.001, "head_lr": 0.001, "schedule": "quarter-cosine"},
    "ranpac": {"lr": 0.01, "head_lr": 0.01, "schedule": "cosine", "batch_size": 48, "epochs": 20},
    "slca": {"lr": 1e-4, "head_lr": 0.01, "schedule": "step"},
    "finetune": {"lr": 0.001, "head_lr": 0.001, "epochs": 20},
    "joint": {"lr": 1e-4, "head_lr": 0.01, "epochs": 30},
}
_TUNED: dict[str, Settings] = {  # The rates are the best of the study's `tuning` table.
    # Four tokens beside 36 patches: about the share that the published 25 have beside 196.
    "l2p": {"lr": 0.01, "pool_size": 10, "top_k": 4, "prompt_length": 1},
    "hide+": {"epochs": 3},
    "dualprompt": {"lr": 0.1},
    "sprompt": {"lr": 0.1},
    "sprompt++": {"lr": 0.1},
    "coda": {"lr": 0.003},
    # Without augmentation, the blocks below the generator see each image once.
    "apg": {"lr": 0.001, "head_lr": 0.001, "crop": 1, "flip": False, "distort": False}
    | {"knowledge_epochs": 10, "knowledge_growth": 0, "knowledge_draws": 16}
    | {"knowledge_batch": 128},
    "ranpac": {"lr": 0.001, "head_lr": 0.01},
    "slca": {"lr": 1e-6},
    "finetune": {"lr": 1e-6},
    "joint": {"lr": 1e-5},
}
_MODULE_RATES = {"input": 0.1, "lora": 0.003, "adapter": 0.003, "film": 0.01}  # Tuned likewise.
_FROM_SCRATCH = {  # At the small scales.
    **{"lr": 0.001, "head_lr": 0.001, "first_lr": 0.001, "first_epochs": 15, "batch_size": 32},
    **{"keep_patches": 1, "crop": 1, "flip": False, "generator_block": 4},
}
_TUNED_FROM_SCRATCH: dict[str, Settings] = {
    "apg": {"head_lr": 0.01, "knowledge_draws": 1000},
    "finetune": {"lr": 1e-5},
}
_FAST_AT_PAPER_SCALE = {"lr": 0.03, "schedule": "cosine"}  # As at the small scales.
_OWN_TASKS = {"eurosat": 5, "resisc45": 9}
_SIZES = {("demo", "sup-21k"): 64, ("laptop", "sup-21k"): 128}
_ANY_PATCH_SIZE = 112  # Patches of 8, 14 and 16 pixels all divide it.
# A pass costs seven of DINOv2-S's, and the features that the head reads are a tenth as long.
_LAPTOP_SUP_21K = {"epochs": 1, "head_lr": 0.01}
PER_TASK = ("hide", "naive", "sprompt", "sprompt++")
_CHARACTERS = {"digits", "rotated-digits", "mnist", "notmnist", "svhn"}


def adjustments(given: Settings) -> Settings:
    """What the method, data, backbone, module, scenario and recipe change in the scale's preset."""
    scale, method, data, backbone = (given[key] for key in ("scale", "method", "data", "backbone"))
    preset: Settings = dict(_EVERY_SCALE.get(method, {}))
    parts = sources.parts(data)
    # A mirrored digit is no digit, though the published 5-Datasets runs mirror everything.
    preset["flip"] = (scale, data) == ("paper", "five-datasets") or _CHARACTERS.isdisjoint(parts)
    if scale == "paper":
        preset |= _benchmark(method, data, backbone) | _PUBLISHED.get(method, {})
        if method == "apg" or backbone in UNTRAINED:
            preset |= _apg(method, data, backbone in UNTRAINED)
    else:
        preset |= _TUNED.get(method, {})
        if given["module"] != "prefix" and method in PER_TASK:
            preset["lr"] = _MODULE_RATES[given["module"]]
        if backbone != _SMALL["backbone"]:
            preset["image_size"] = _SIZES.get((scale, backbone), _ANY_PATCH_SIZE)
        if (scale, backbone) == ("laptop", "sup-21k"):
            preset |= _LAPTOP_SUP_21K
        if backbone in UNTRAINED:
            preset |= _FROM_SCRATCH
        if backbone in UNTRAINED and scale == "laptop":
            preset |= {"train_per_class": 500, "test_per_class": 200}
            preset |= _TUNED_FROM_SCRATCH.get(method, {})
    if given["recipe"] == "fast":
        epochs: int = preset.get("epochs") or (20 if scale == "paper" else SCALES[scale]["epochs"])
        preset |= {"epochs": max(1, epochs // 4), "keep_patches": 0.5}
        preset |= _FAST_AT_PAPER_SCALE if scale == "paper" else {}
    if backbone == "scratch-small":
        preset |= {"image_size": 28, "generator_block": 4}
    if sources.is_users_own(data):
        preset |= {"train_per_class": None, "test_per_class": None}
    if method == "dualprompt":
        preset["shared_blocks"] = min(2, given["prompt_blocks"] - 1)
    return preset | _stream(data, given["scenario"])


def _stream(data: str, scenario: str) -> Settings:
    """The tasks and the scenario that the data brings."""
    preset: Settings = {"router": "true"} if scenario == "task" else {}
    if len(parts := sources.parts(data)) > 1:
        preset["tasks"] = len(parts)
    elif domains := sources.count_domains(data, scenario == "domain"):
        preset |= {"scenario": "domain", "tasks": domains}
    elif data in _OWN_TASKS:
        preset["tasks"] = _OWN_TASKS[data]
    return preset


def _apg(method: str, data: str, scratch: bool) -> Settings:
    """The released configurations. Their rates are 0.001 for a batch of 1,024."""
    batch = (512 if data == "imagenet100" else 256) if scratch else 192
    preset: Settings = {"epochs": 100, "batch_size": batch, "normalise": "native"}
    preset |= dict.fromkeys(("lr", "head_lr"), 0.001 * batch / 1024)
    if scratch:
        preset |= {"first_epochs": 750 if data == "cifar100" else 450, "optimiser": "adam"}
    if method != "apg":
        return preset
    slots = {"cifar100": 500, "imagenet100": 1300}.get(data, 150)
    preset |= {"knowledge_draws": 4 * slots, "knowledge_growth": 10 if slots == 150 else 5}
    return preset | ({"generator_block": 10} if scratch else {"tri_weight": 0})


def _benchmark(method: str, data: str, backbone: str) -> Settings:
    """Appendix C of the HiDe-Prompt paper, and what each method's code varies by data set."""
    if data == "five-datasets":
        keys = {"key_weight": 0.5} if method == "dualprompt" else {}
        return {"epochs": 40 if backbone.startswith("sup-") else 20} | keys
    if data in ("imagenet-r", "cub200"):
        longer = {"prompt_length": 20} if method in ("hide", "naive") else {}
        return {"epochs": 50, "decay_at": 0.8} | longer
    return {"epochs": 10} if method == "l2p" else {}
