"""The control: no prompt, and the task-masked head and the recipe that the prompt methods have."""

from dataclasses import dataclass

import torch.nn.functional as F

from hidekit.data.stream import Task
from hidekit.methods.base import Config
from hidekit.methods.heads import WithHead, new_head
from hidekit.methods.optimiser import Terms
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import Batch, Loop, is_plain


class LinearHead(WithHead):
    name, title, colour = "linear", "Linear (control)", "#888888"

    @dataclass
    class Settings(Loop):
        _unread = ("lr",)

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.released:
                self.set_released_baseline(case)
            if case.tuned and case.backbone == "facebook/dinov2-base":
                self.head_lr = 0.003

    def learn(self, task: Task) -> None:
        config, bank, head = self.config, self.bank, new_head(self, task)
        banked = is_plain(config) and config.keep_patches == 1
        plain = bank.uninstructed(task.images).to(bank.device) if banked else None

        def loss(batch: Batch) -> Terms:
            if plain is None:
                h = bank.backbone(batch.pixels, tokens=batch.tokens)
            else:
                h = plain[batch.rows]
            return {"cross-entropy": F.cross_entropy(F.linear(h, *head), batch.labels)}

        optimiser = self.optimiser([([*head], config.head_lr)])
        self.minimise(task, loss, optimiser, passes=0 if banked else 1)
        self.keep_head(head)

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        return 1 if is_plain(config) else config.epochs, 1

    @classmethod
    def needs_two_classes(cls, config: Config) -> bool:
        return True
