"""Methods, backbones and data sets as papers spell them."""

from collections.abc import Mapping
from typing import Any

from hidekit import naming
from hidekit.presets import PER_TASK

TITLES = {
    "hide": "HiDe-Prompt",
    "hide+": "HiDe+",
    "naive": "Naive",
    "l2p": "L2P",
    "dualprompt": "DualPrompt",
    "sprompt": "S-Prompt",
    "sprompt++": "S-Prompt++",
    "coda": "CODA-Prompt",
    "apg": "APG",
    "ncm": "Nearest mean",
    "lda": "Discriminant",
    "ranpac": "RanPAC",
    "ranpac-frozen": "RanPAC, frozen",
    "slca": "SLCA",
    "finetune": "Fine-tuning (new logits)",
    "joint": "Joint training",
    "dinov2-small": "DINOv2-S",
    "sup-21k": "Sup-21K",
    "sup-21k-1k": "Sup-21K+1K",
    "ibot-21k": "iBOT-21K",
    "ibot-1k": "iBOT-1K",
    "dino-1k": "DINO-1K",
    "moco-1k": "MoCo-1K",
    "cifar100": "CIFAR-100",
    "imagenet-r": "ImageNet-R",
    "cub200": "CUB-200",
    "five-datasets": "5-Datasets",
    "fashion-mnist": "Fashion-MNIST",
    "eurosat": "EuroSAT",
    "resisc45": "RESISC45",
    "imagenet100": "ImageNet-100",
    "cifar100-superclasses": "CIFAR-100 superclasses",
}
MODULES = {
    "prefix": "Prefix",
    "input": "Input prompt",
    "lora": "LoRA",
    "adapter": "Adapter",
    "film": "FiLM",
}
LOSSES = {"cls": "L_cls", "conc": "L_conC", "cona": "L_conA", "attn": "L_attn", "tri": "L_tri"}
_ROUTERS = {"keys": "", "tii": "+TII", "lda": "+closed-form router", "true": "+true task"}
_HEADS = {"trained": "", "tap": "+TAP", "lda": "+closed-form head", "per-task": "+per-task head"}


def title(name: str) -> str:
    if naming.is_own(name):
        return name.partition("@")[0]
    return TITLES.get(name) or (f"HiDe-Prompt ({MODULES[name]})" if name in MODULES else name)


def method_title(config: Mapping[str, Any]) -> str:
    """A method's name. For HiDe-Prompt's variants, the components that are on, as in Table 3."""
    name, module = _variant(config), config.get("module", "prefix")
    if module != "prefix" and config["method"] in PER_TASK:
        name += f" ({MODULES[module]})"
    name += ", fast recipe" * (config.get("recipe") == "fast")
    return name + ", task given" * (config.get("scenario") == "task")


def protocol(config: Mapping[str, Any]) -> str:
    """As APG's paper writes it: the classes of a larger first task, and the other tasks."""
    first = config["first_task"] or 0
    return f"B{first}-T{config['tasks'] - bool(first)}"


def _variant(config: Mapping[str, Any]) -> str:
    method = config["method"]
    if method == "apg":
        names = list(LOSSES) if config["generated_prompts"] else ["cls", "conc"]
        off = ["generator"] * (not config["generated_prompts"])
        off += [LOSSES[name] for name in names if not config[f"{name}_weight"]]
        return f"APG without {', '.join(off)}" if off else "APG"
    if method == "hide+":
        routers = {"frozen": ", frozen router", "latest": ", uncorrected", "corrected": ""}
        return title(method) + routers[config["routing"]] + ", no blend" * (not config["blend"])
    given = config.get("scenario") == "task"
    config = {**config, "router": "tii" if method == "hide" else "keys"} if given else config
    if method == "finetune" and config["train_logits"] == "seen":
        return "Fine-tuning (all logits)"
    if method in ("sprompt", "sprompt++"):
        name = title("sprompt" if config["head"] == "per-task" else "sprompt++")
        return name + _ROUTERS[config["router"]]
    if method not in ("hide", "naive"):
        return title(method)
    name = "Naive" if config["ensemble"] == "none" else "WTP"
    name += _ROUTERS[config["router"]] + _HEADS[config["head"]] + "+CR" * (config["cr_weight"] > 0)
    return "HiDe-Prompt" if name == "WTP+TII+TAP+CR" else name
