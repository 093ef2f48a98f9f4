"""HiDe+: HiDe-Prompt's three parts, rebuilt around the module that tasks hand on.

Each task's LoRA starts from the last, so the latest one is adapted to all tasks so far. The router
reads features under it, and old classes' statistics follow it as it drifts. Router and head are
closed-form discriminants, and their logits add up.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods.base import Config, Load, Prediction, pack, unpack
from hidekit.methods.heads import Layers, Pooled, discriminant, pool
from hidekit.methods.hide.wtp import WithinTask
from hidekit.methods.trainer import passes_in_training
from hidekit.settings import Share

_RIDGE = 3  # On the drift, in units of the features' mean squared spread.


def follow(old: Pooled, before: Tensor, after: Tensor) -> Pooled:
    """Move `old` by the affine map that takes one task's features from `before` to `after`.

    Ridge regression holds the map near the identity in directions that the task does not show.
    """
    start, end = before.double().mean(0), after.double().mean(0)
    centred, eye = before - start, torch.eye(len(start), dtype=torch.float64)
    gram = centred.T @ centred
    ridge = _RIDGE * gram.trace() / len(gram) + 1e-12
    drift = eye + torch.linalg.solve(gram + ridge * eye, centred.T @ (after - end - centred))
    return Pooled((old.means - start) @ drift + end, drift.T @ old.scatter @ drift)


class HiDePlus(WithinTask):
    name, title, colour = "hide+", "HiDe+", "#EE3377"
    settled = ("routing",)

    class ReadoutSettings:
        routing: Literal["corrected", "latest", "frozen"] = "corrected"
        blend: bool = True
        shrinkage: Share = 0.3

    recipes = {
        "": {"module": "lora", "lr": 0.001, "schedule": "cosine", "cr_weight": 0},
        "tuned": {"head_lr": 0.003},
    }

    def learn(self, task: Task) -> None:
        self.learned.append(self.reuse(task) or self.wtp(task))
        router, head = (next(unpack(self.kept, name, Pooled), None) for name in ("router", "head"))
        own = self.bank.instructed(task.images, self.prompts[-1:])
        if router and self.config.routing == "corrected":
            router = follow(router, self.bank.instructed(task.images, self.prompts[-2:-1]), own)
        self.kept |= pack("learned", self.learned)
        self.kept |= pack("router", [pool(router, task, self._routed_on(task.images))])
        self.kept |= pack("head", [pool(head, task, own)])
        self.append("images", torch.tensor([len(task.images)]))

    def prediction(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        routing = self._logits("router", self._routed_on(images))
        tasks = class_tasks(self.task_sizes)[routing.argmax(1)]
        if self.config.scenario == "task" and true_tasks is not None:
            tasks = true_tasks
        logits = self._logits("head", features := self.features_in_tasks(images, tasks))
        return Prediction((logits + routing) / 2 if self.config.blend else logits, tasks, features)

    def _routed_on(self, images: Sequence[Image]) -> Tensor:
        if self.config.routing == "frozen":
            return self.bank.uninstructed(images)
        return self.bank.instructed(images, self.prompts[-1:])

    def _logits(self, name: str, features: Tensor) -> Tensor:
        means, scatter = next(unpack(self.kept, name, Pooled))
        layer = discriminant(means, scatter / self.kept["images"].sum(), self.config.shrinkage)
        return Layers([layer])(features)

    @classmethod
    def cost_in_passes(cls, config: Config, load: Load) -> float:
        return load.train * (passes_in_training(config) + 2) + load.retested + load.test

    @classmethod
    def variant_title(cls, config: Config) -> str:
        routers = {"frozen": ", frozen router", "latest": ", uncorrected", "corrected": ""}
        return cls.title + routers[config.routing] + ", no blend" * (not config.blend)
