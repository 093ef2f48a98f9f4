"""Learning to Prompt (Wang et al., 2022, arXiv:2112.08654).

All tasks share one pool of prompts, each with a key. The prompts whose keys are nearest to the
query join the image's tokens before the first block.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.settings import Rows, Weight
from hidekit.core.tensors import State
from hidekit.data.stream import Task
from hidekit.methods.base import Config
from hidekit.methods.heads import cosines, uniform
from hidekit.methods.pool import Instruction, Pool
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import Prompt


class L2P(Pool):
    name, title, colour = "l2p", "L2P", "#CC79A7"

    @dataclass
    class Settings(Prompt, Pool.Settings):
        pool_size: Annotated[int, Field(gt=0, le=10_000)] = 30
        top_k: Rows = 5
        key_weight: Weight = 0.1

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.released:
                self.set_released_baseline(case)
                self.pool_size, self.top_k = 10, 4
                if case.data == "five-datasets":
                    self.pool_size, self.prompt_length, self.key_weight = 20, 10, 0.5
            elif case.published:
                if case.data not in ("imagenet-r", "cub200", "five-datasets"):
                    self.epochs = 10
            else:
                # Four tokens beside 36 patches are about as the published 25 beside 196.
                self.pool_size, self.top_k, self.prompt_length = 10, 4, 1
                self.prompt_scale = 0.02  # Few steps cannot undo tokens far above the image's.
                self.lr = 0.01
                if case.tuned and case.backbone in ("sup-21k", "dino-1k", "facebook/dinov2-base"):
                    self.lr = 0.03

    def grow(self, task: Task, width: int, random: torch.Generator) -> dict[str, int]:
        if task.index == 0:
            size, length = self.config.pool_size, self.config.prompt_length
            self.kept["prompts"] = self.config.prompt_scale * uniform(
                size, length, width, random=random
            )
            self.kept["keys"] = uniform(size, width, random=random)
        return {"prompts": 0, "keys": 0}

    def instruct(self, pool: State, queries: Tensor, training: bool) -> Instruction:
        nearest, chosen = cosines(queries, pool["keys"]).topk(self.config.top_k)
        # Unlike indexing, on a CPU this sums a repeated prompt's gradients in a fixed order.
        prompts = pool["prompts"].index_select(0, chosen.flatten())
        pull = -self.config.key_weight * nearest.sum(1).mean()  # All that trains the keys.
        return Instruction(None, prompts.view(len(queries), -1, queries.shape[1]), {"keys": pull})

    def select(self, pool: State, queries: Tensor) -> Tensor:
        scores = cosines(queries, pool["keys"])
        return torch.zeros_like(scores).scatter(1, scores.topk(self.config.top_k).indices, 1)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.top_k > config.pool_size:
            raise HidekitError(f"top_k={config.top_k} exceeds pool_size={config.pool_size}.")
