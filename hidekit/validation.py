"""Reading a setting's value, and refusing values and combinations that make no sense."""

import math
import re
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from hidekit.backbone.weights import UNTRAINED
from hidekit.errors import HidekitError, check_choice

if TYPE_CHECKING:
    from hidekit.config import Config

_MAY_BE_ZERO = ("seed", "alpha", "orthogonality", "shared_blocks", "generated_prompts")
_MOST = dict.fromkeys(("alpha", "crop", "keep_patches", "shrinkage", "decay_at"), 1)
_MOST["seed"] = 2**32 - 1


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as the field's type, from that type or from its spelling."""
    if get_origin(kind) is Literal:
        check_choice(key, value, get_args(kind))
        return value
    word = str(value).strip().lower()
    if get_origin(kind) in (Union, types.UnionType):
        return None if word == "none" else convert(key, value, get_args(kind)[0])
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


def check_range(key: str, value: float) -> None:
    may_be_zero = key in _MAY_BE_ZERO or key.endswith(("_weight", "_growth"))
    most = _MOST.get(key, math.inf)
    if not (math.isfinite(value) and 0 <= value <= most and (value or may_be_zero)):
        wanted = "0 or more" if may_be_zero else "above 0"
        wanted += f" and at most {most}" if most < math.inf else ""
        raise HidekitError(f"{key} must be {wanted}, not {value}.")


def with_protocol(settings: dict[str, Any]) -> dict[str, Any]:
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


def check_together(config: "Config") -> None:
    if config.recipe == "fast" and config.method != "hide":
        raise HidekitError(f"Only hide has a fast recipe; {config.method} takes recipe=standard.")
    if config.accumulate > config.batch_size:
        raise HidekitError(
            f"accumulate={config.accumulate} exceeds batch_size={config.batch_size}."
        )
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
    if config.scenario == "task" and config.prompted and config.router != "true":
        raise HidekitError("With scenario=task each image's task is given; leave router at true.")
    if config.from_scratch and config.method not in ("apg", "finetune", "joint"):
        raise HidekitError(
            f"{config.method} needs pretrained weights, which {' and '.join(UNTRAINED)} lack; "
            "choose from: apg, finetune, joint."
        )
    if config.method == "apg" and not config.apg_losses:
        raise HidekitError("Every loss of APG is switched off, so nothing would be learned.")
