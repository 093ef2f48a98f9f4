"""Attention to prompts, and the class token's attention over the image."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch

from hidekit.core.errors import HidekitError
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import probe, traces, view
from hidekit.probes.arrays import as_array
from hidekit.runs.run import Run


def prefix_mass(weights: Any) -> np.ndarray:
    """[N, heads]: the share of attention that goes to the prefix, averaged over queries.

    `weights` is [N, heads, tokens, prefix + tokens], with the prefix first.
    """
    array = _weights(weights)
    return array[..., : array.shape[3] - array.shape[2]].sum(3).mean(2)


def class_token_map(weights: Any, patches: int | None = None) -> np.ndarray:
    """[N, side, side]: the first query's attention to the last `patches` keys, over all heads.

    By default every token but the first is a patch.
    """
    array = _weights(weights)
    patches = patches or array.shape[2] - 1
    side = math.isqrt(patches)
    if not patches or side * side != patches:
        raise HidekitError(f"{patches} patches do not form a square; give their number as patches.")
    return array[:, :, 0, -patches:].mean(1).reshape(-1, side, side)


def _weights(weights: Any) -> np.ndarray:
    array = as_array(weights)
    if array.ndim != 4 or array.shape[3] < array.shape[2]:
        raise HidekitError(
            f"Attention must be [images, heads, tokens, prefix + tokens], not {list(array.shape)}."
        )
    return array


@probe
def prompt_attention(run: Run, images_per_task: int = 20) -> pd.DataFrame:
    """Each prompted block's and head's mass on the prefix, for each task under its own prompt.

    `uniform` is the mass that the prefix would get if attention were spread evenly.
    """
    model, _ = view(run, TaskPrompts)
    if (module := run.config.module) not in ("prefix", "input"):
        raise HidekitError(
            f"module={module} adds no tokens to attend to; see what it changes with cka_by_block."
        )
    blocks = run.config.prompt_blocks if module == "prefix" else None

    def pick(trace: Any) -> list[torch.Tensor]:
        return [
            torch.tensor(prefix_mass(weights)) for weights in [*trace.attention.values()][:blocks]
        ]

    rows = []
    for task, (masses,) in enumerate(traces(run, images_per_task, pick, [True]), 1):
        for block, mass in enumerate(masses, 1):
            rows += [(task, block, head, m) for head, m in enumerate(mass.mean(0).tolist(), 1)]
    vit, length = model.bank.backbone.vit, run.config.prompt_length
    keys = length + vit.num_prefix_tokens + vit.patch_embed.num_patches
    frame = pd.DataFrame(rows, columns=["task", "block", "head", "mass"])
    return frame.assign(uniform=length / keys)
