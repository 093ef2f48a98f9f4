"""Learning to Prompt (Wang et al., 2022, arXiv:2112.08654).

All tasks share one pool of prompts, each with a key. The prompts whose keys are nearest to the
query join the image's tokens before the first block.
"""

from typing import Annotated

import torch
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.settings import Rows, UpTo, Weight
from hidekit.core.tensors import State
from hidekit.data.stream import Task
from hidekit.methods.base import Config
from hidekit.methods.heads import cosines, uniform
from hidekit.methods.hide.wtp import Prompt
from hidekit.methods.pool import Instruction, Pool
from hidekit.methods.trainer import RELEASED


class L2P(Pool):
    name, title, colour = "l2p", "L2P", "#CC79A7"
    capabilities = ("selection",)

    class Settings(Prompt):
        pool_size: Annotated[int, UpTo(10_000)] = 30
        top_k: Rows = 5
        key_weight: Weight = 1.0

    recipes = {
        "": {"key_weight": 0.1},
        # Four tokens beside 36 patches: about the share that the published 25 have beside 196.
        "small": {"lr": 0.01, "pool_size": 10, "top_k": 4, "prompt_length": 1}
        | {"prompt_scale": 0.02},  # Few steps cannot undo tokens far larger than the image's.
        "tuned backbone=sup-21k|facebook/dinov2-base": {"lr": 0.03},
        "published data!=imagenet-r|cub200|five-datasets": {"epochs": 10},
        "recipe=released": RELEASED | {"pool_size": 10, "top_k": 4},
        "recipe=released data=five-datasets": {"pool_size": 20, "prompt_length": 10}
        | {"key_weight": 0.5},
    }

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
