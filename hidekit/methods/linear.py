"""The control: no prompt, and the task-masked head and the recipe that the prompt methods have."""

import torch.nn.functional as F

from hidekit.data.stream import Task
from hidekit.methods.base import Config, Load
from hidekit.methods.heads import WithHead, new_head
from hidekit.methods.optimiser import Optimiser, Terms
from hidekit.methods.trainer import RELEASED, Batch, is_plain, passes_in_training


class LinearHead(WithHead):
    name, title, colour = "linear", "Linear (control)", "#888888"
    without_settings = ("lr",)
    recipes = {
        "tuned backbone=facebook/dinov2-base": {"head_lr": 0.003},
        "recipe=released": RELEASED,
    }

    def learn(self, task: Task) -> None:
        config, bank, head = self.config, self.bank, new_head(self, task)
        banked = is_plain(config) and config.keep_patches == 1
        plain = bank.uninstructed(task.images).to(bank.device) if banked else None

        def loss(batch: Batch) -> Terms:
            h = (
                bank.backbone(batch.pixels, tokens=batch.tokens)
                if plain is None
                else plain[batch.rows]
            )
            return {"cross-entropy": F.cross_entropy(F.linear(h, *head), batch.labels)}

        optimiser = Optimiser([([*head], config.head_lr)], bank.precision, clip=config.clip)
        self.minimise(task, loss, optimiser, passes=not banked)
        self.keep_head(head)

    @classmethod
    def cost_in_passes(cls, config: Config, load: Load) -> float:
        return load.unbanked + load.train * passes_in_training(config, not is_plain(config))
