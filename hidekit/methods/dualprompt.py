"""DualPrompt (Wang et al., 2022, arXiv:2204.04799).

A general prefix, which every task trains, enters the first blocks. A task's expert prefix enters
the next ones: the true task's in training, and that of the nearest key at test time.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Prediction, State
from hidekit.methods.pool import Instruction, Pool, cosines, uniform


class DualPrompt(Pool):
    def grow(self, task: Task, width: int, random: torch.Generator) -> dict[str, int]:
        config = self.config
        if task.index == 0:
            shared, own = config.shared_blocks, config.prompt_blocks - config.shared_blocks
            self.kept["general"] = uniform(1, shared, 2, config.shared_length, width, random=random)
            self.kept["experts"] = uniform(1, own, 2, config.prompt_length, width, random=random)
        else:
            self.append("experts", self.kept["experts"][-1:])
        self.append("keys", uniform(1, width, random=random))
        return {"general": 0, "experts": task.index, "keys": task.index}

    def instruct(self, pool: State, queries: Tensor, training: bool) -> Instruction:
        scores = cosines(queries, pool["keys"])
        expert = pool["experts"][-1:] if training else pool["experts"][scores.argmax(1)]
        pull = -self.config.key_weight * scores[:, -1].mean()
        return Instruction([*pool["general"].unbind(1), *expert.unbind(1)], penalty=pull)

    def select(self, pool: State, queries: Tensor) -> Tensor:
        return F.one_hot(cosines(queries, pool["keys"]).argmax(1), len(pool["keys"])).float()

    def predict(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        return Prediction(self.score(self.features(images)), self.selection(images).argmax(1))
