"""DualPrompt (Wang et al., 2022, arXiv:2204.04799).

A general prefix, which every task trains, enters the first blocks. A task's expert prefix enters
the next ones: the true task's in training, and that of the nearest key at test time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.settings import CountOrZero, Rows, Weight
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config, Prediction
from hidekit.methods.heads import cosines, uniform
from hidekit.methods.pool import Instruction, Pool
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import Prefix


class DualPrompt(Pool):
    name, title, colour = "dualprompt", "DualPrompt", "#009E73"

    @dataclass
    class Settings(Prefix, Pool.Settings):
        shared_length: Rows = 5
        shared_blocks: CountOrZero = 2
        key_weight: Weight = 1.0

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.shared_blocks = min(2, self.prompt_blocks - 1)
            if case.published:
                self.prompt_length = 20
                if case.data == "five-datasets":
                    self.key_weight = 0.5
            else:
                self.lr = 0.1
            if case.released:
                self.set_released_baseline(case)
                if case.data == "five-datasets":
                    self.prompt_length, self.shared_length = 40, 10
            if case.tuned and case.backbone == "dinov2-small":
                self.lr = 0.3
            if case.tuned and case.backbone == "sup-21k":
                self.head_lr = 0.03
            if case.tuned and case.backbone == "facebook/dinov2-base":
                self.head_lr = 0.003

    def grow(self, task: Task, width: int, random: torch.Generator) -> dict[str, int]:
        config, shared = self.config, self.config.shared_blocks
        if task.index == 0:
            general = uniform(1, shared, 2, config.shared_length, width, random=random)
            expert = uniform(
                1, config.prompt_blocks - shared, 2, config.prompt_length, width, random=random
            )
            self.kept |= {
                "general": config.prompt_scale * general,
                "experts": config.prompt_scale * expert,
            }
        else:
            self.append("experts", self.kept["experts"][-1:])
        self.append("keys", uniform(1, width, random=random))
        return {"general": 0, "experts": task.index, "keys": task.index}

    def instruct(self, pool: State, queries: Tensor, training: bool) -> Instruction:
        scores = cosines(queries, pool["keys"])
        expert = pool["experts"][-1:] if training else pool["experts"][scores.argmax(1)]
        pull = -self.config.key_weight * scores[:, -1].mean()
        return Instruction([*pool["general"].unbind(1), *expert.unbind(1)], None, {"keys": pull})

    def select(self, pool: State, queries: Tensor) -> Tensor:
        return F.one_hot(cosines(queries, pool["keys"]).argmax(1), len(pool["keys"])).float()

    def prediction(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        return super().prediction(images)._replace(tasks=self.selection(images).argmax(1))

    def learned_prompts(self) -> Tensor:
        return self.kept["experts"]

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.shared_blocks >= config.prompt_blocks:
            raise HidekitError(
                f"shared_blocks={config.shared_blocks} leaves none of prompt_blocks="
                f"{config.prompt_blocks} for the tasks' own prompts."
            )
