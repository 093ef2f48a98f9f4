"""CODA-Prompt (Smith et al., 2023, arXiv:2211.13218).

Each prompted block has components: a prefix P, a key K and an attention vector A. An image's prefix
is Σ cos(q ⊙ A, K) · P. A task adds its own components and leaves the earlier ones fixed.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.settings import Rows, Weight
from hidekit.core.tensors import State
from hidekit.data.stream import Task
from hidekit.methods.base import Config
from hidekit.methods.pool import Instruction, Pool
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import Prefix

_PARTS = ("prompts", "keys", "attention")  # Each is [components, blocks, size].


class Coda(Pool):
    name, title, colour = "coda", "CODA-Prompt", "#56B4E9"

    @dataclass
    class Settings(Prefix, Pool.Settings):
        _unread = ("prompt_scale",)
        prompt_length: Rows = 4
        pool_size: Annotated[int, Field(gt=0, le=10_000)] = 100
        orthogonality: Weight = 0.0

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.published:
                self.lr, self.head_lr, self.schedule = 0.001, 0.001, "quarter-cosine"
            else:
                self.lr = 0.003
            tried = ("dinov2-small", "facebook/dinov2-base", "sup-21k", "dino-1k")
            if case.tuned and case.backbone in tried:
                self.lr = 0.009

    def grow(self, task: Task, width: int, random: torch.Generator) -> dict[str, int]:
        config = self.config
        each = config.pool_size // config.tasks
        if task.index:  # As many as before, also in a run that continues another.
            each = len(self.kept["keys"]) // task.index
        for name, size in zip(
            _PARTS, (2 * config.prompt_length * width, width, width), strict=True
        ):
            new = torch.randn(each, config.prompt_blocks, size, generator=random)
            self.append(name, orthonormal(new, self.kept.get(name, new[:0])))
        return dict.fromkeys(_PARTS, task.index * each)

    def instruct(self, pool: State, queries: Tensor, training: bool) -> Instruction:
        mixed = torch.einsum("imb,mbs->ibs", self.select(pool, queries), pool["prompts"])
        prefix = mixed.unflatten(2, (2, self.config.prompt_length, -1))
        if not (training and self.config.orthogonality):
            return Instruction(prefix, None, {})
        overlaps = sum(overlap(pool[name]) for name in _PARTS)
        return Instruction(prefix, None, {"orthogonality": self.config.orthogonality * overlaps})

    def select(self, pool: State, queries: Tensor) -> Tensor:
        """cos(q ⊙ A, K) as [images, components, blocks], without forming every q ⊙ A."""
        attention, keys = pool["attention"], F.normalize(pool["keys"], dim=2)
        products = torch.einsum("id,mbd->imb", queries, attention * keys)
        squares = torch.einsum("id,mbd->imb", queries.square(), attention.square())
        return products * squares.clamp(min=1e-24).rsqrt()

    def learned_prompts(self) -> Tensor:
        return self.kept["prompts"].unflatten(2, (2, self.config.prompt_length, -1))

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.pool_size < config.tasks:
            raise HidekitError(
                f"pool_size={config.pool_size} is less than one for each of {config.tasks} tasks."
            )


def orthonormal(new: Tensor, old: Tensor) -> Tensor:
    """In each block, unit rows from `new` at right angles to each other and to all of `old`.

    Rows beyond the number of dimensions cannot be, and are only scaled.
    """
    columns = torch.cat([old, new]).permute(1, 2, 0).double()
    rows = torch.linalg.qr(columns).Q.permute(2, 0, 1)[len(old) :].float()
    return torch.cat([rows, F.normalize(new[len(rows) :], dim=2)])


def overlap(rows: Tensor) -> Tensor:
    """mean((BBᵀ - I)²), summed over the blocks."""
    gram = torch.einsum("mbs,nbs->bmn", rows, rows)
    return (gram - torch.eye(len(rows), device=rows.device)).square().mean((1, 2)).sum()
