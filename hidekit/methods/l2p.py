"""Learning to Prompt (Wang et al., 2022, arXiv:2112.08654).

All tasks share one pool of prompts, each with a key. The prompts whose keys are nearest to the
query join the image's tokens before the first block.
"""

import torch
from torch import Tensor

from hidekit.data.stream import Task
from hidekit.methods.base import State
from hidekit.methods.pool import Instruction, Pool, cosines, uniform


class L2P(Pool):
    def grow(self, task: Task, width: int, random: torch.Generator) -> dict[str, int]:
        if task.index == 0:
            size, length = self.config.pool_size, self.config.prompt_length
            self.kept["prompts"] = uniform(size, length, width, random=random)
            self.kept["keys"] = uniform(size, width, random=random)
        return {"prompts": 0, "keys": 0}

    def instruct(self, pool: State, queries: Tensor, training: bool) -> Instruction:
        nearest, chosen = cosines(queries, pool["keys"]).topk(self.config.top_k)
        # Unlike indexing, on a CPU this sums a repeated prompt's gradients in a fixed order.
        prompts = pool["prompts"].index_select(0, chosen.flatten())
        pull = -self.config.key_weight * nearest.sum(1).mean()  # All that trains the keys.
        return Instruction(inputs=prompts.view(len(queries), -1, queries.shape[1]), penalty=pull)

    def select(self, pool: State, queries: Tensor) -> Tensor:
        scores = cosines(queries, pool["keys"])
        return torch.zeros_like(scores).scatter(1, scores.topk(self.config.top_k).indices, 1)
