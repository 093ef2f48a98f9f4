"""What a task may add to the frozen backbone: a prefix, an input prompt, LoRA, an adapter or FiLM.

Each is one tensor of [blocks, parts, rows, width], so all are mixed, stored and stacked alike, and
every image of a batch can have its own.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone, Edit
    from hidekit.core.settings import Settings

TITLES = {
    "prefix": "Prefix",
    "input": "Input prompt",
    "lora": "LoRA",
    "adapter": "Adapter",
    "film": "FiLM",
}


def start(config: "Settings", width: int, random: torch.Generator) -> Tensor:
    """The first task's module. LoRA, the adapter and FiLM start by changing nothing."""
    blocks, length, rank = config.prompt_blocks, config.prompt_length, config.rank
    shape = {
        "prefix": (blocks, 2, length),  # Keys and values
        "input": (1, 1, length),
        "lora": (blocks, 4, rank),  # Down and up for the keys, then for the values
        "adapter": (blocks, 2, rank),  # Down and up
        "film": (blocks, 4, 1),  # Scale and shift after the first norm, then after the second
    }[config.module]
    if config.module == "film":
        return torch.zeros(*shape, width)
    if config.module in ("lora", "adapter"):
        return low_rank((*shape, width), random)
    return config.prompt_scale * (2 * torch.rand(*shape, width, generator=random) - 1)


def low_rank(shape: tuple[int, ...], random: torch.Generator | None = None) -> Tensor:
    """A new LoRA or adapter: each projection down is random, and each one up is zero."""
    module = (2 * torch.rand(shape, generator=random) - 1) / shape[-1] ** 0.5
    module[:, 1::2] = 0
    return module


def instructed(
    backbone: "Backbone", kind: str, pixels: Tensor, modules: Tensor, **options: Any
) -> Tensor:
    """Features under `modules`: one for each image, or one for all."""
    if kind == "prefix":
        return backbone(pixels, modules, **options)
    if kind == "input":
        return backbone(pixels, inputs=modules[:, 0, 0], **options)
    backbone.check_blocks(modules.shape[1])
    return backbone(pixels, edit=edit(kind, modules), **options)


def edit(kind: str, modules: Tensor) -> "Edit":
    """How the backbone applies LoRA, adapters or FiLM of [B or 1, blocks, parts, rows, width]."""
    return partial(_edit, kind, modules.unbind(1))


def _edit(
    kind: str, blocks: tuple[Tensor, ...], block: int, site: str, x: Tensor, y: Tensor
) -> Tensor:
    if block >= len(blocks):
        return y
    parts = blocks[block].unbind(1)  # Each is [B or 1, rows, width].
    if (kind, site) == ("lora", "qkv"):
        keys, values = (x @ down.mT @ up for down, up in (parts[:2], parts[2:]))
        return y + torch.cat([torch.zeros_like(keys), keys, values], dim=2)
    if (kind, site) == ("adapter", "mlp"):  # The norm lets one rate suit every block.
        down, up = parts
        return y + (F.layer_norm(x, x.shape[-1:]) @ down.mT).relu() @ up
    if kind == "film" and site.startswith("norm"):
        scale, shift = parts[:2] if site == "norm1" else parts[2:]
        return torch.addcmul(y + shift, y, scale)
    return y
