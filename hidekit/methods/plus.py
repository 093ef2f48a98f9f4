"""HiDe+: HiDe-Prompt's three parts, rebuilt around the module that tasks hand on.

Each task's LoRA starts from the last, so the latest one is adapted to all tasks so far. The router
reads features under it, and old classes' statistics follow it as it drifts. Router and head are
closed-form discriminants, and their logits add up.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods.base import Kept, Prediction, State, pack, unpack
from hidekit.methods.trainer import step_cost
from hidekit.methods.wtp import learn_module
from hidekit.readout.fit import Learned
from hidekit.readout.heads import classify, discriminant

_RIDGE = 3  # On the drift, in units of the features' mean squared spread.


class Pooled(NamedTuple):
    """Class means, and the scatter of all images about them, in float64."""

    means: Tensor  # [classes, width]
    scatter: Tensor  # [width, width]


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


def extend(old: Pooled | None, task: Task, features: Tensor) -> Pooled:
    groups = task.by_class(features.double())
    centred = torch.cat([rows - rows.mean(0) for rows in groups])
    new = Pooled(torch.stack([rows.mean(0) for rows in groups]), centred.T @ centred)
    return Pooled(torch.cat([old.means, new.means]), old.scatter + new.scatter) if old else new


class HiDePlus(Kept):
    def __init__(self, config: Config, bank: Bank) -> None:
        super().__init__(replace(config, cr_weight=0), bank)
        self._adopted: list[Learned] = []

    def learn(self, task: Task) -> None:
        past = list(unpack(self.kept, "learned", Learned))
        if task.index < len(self._adopted):
            learned = self._adopted[task.index]
        else:
            learned = learn_module(self.config, self.bank, task, past)
        router, head = (next(unpack(self.kept, name, Pooled), None) for name in ("router", "head"))
        own = self._under(task.images, learned.prompt)
        if router and self.config.routing == "corrected":
            router = follow(router, self._under(task.images, past[-1].prompt), own)
        self.kept |= pack("learned", [*past, learned])
        self.kept |= pack("router", [extend(router, task, self.features(task.images))])
        self.kept |= pack("head", [extend(head, task, own)])
        self.append("task_sizes", torch.tensor([len(task.classes)]))
        self.append("images", torch.tensor([len(task.images)]))

    def predict(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        routing = self._logits("router", self.features(images))
        tasks = class_tasks(self.kept["task_sizes"].tolist())[routing.argmax(1)]
        if self.config.scenario == "task" and true_tasks is not None:
            tasks = true_tasks
        logits = self._logits("head", self.bank.instructed(images, self._modules(), tasks))
        return Prediction((logits + routing) / 2 if self.config.blend else logits, tasks)

    def features(self, images: Sequence[Image]) -> Tensor:
        """What the router reads."""
        if self.config.routing == "frozen":
            return self.bank.uninstructed(images)
        return self._under(images, self._modules()[-1])

    def adopt(self, state: State) -> None:
        self._adopted = max(self._adopted, list(unpack(state, "learned", Learned)), key=len)

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        config, tested = self.config, len(test_images)
        if task.index < len(self._adopted):
            return tested
        training = len(task.images) * (step_cost(config) * config.epochs + 2)
        return training + tested * (1 + max(1, config.tasks - task.index))

    def _modules(self) -> list[Tensor]:
        return [learned.prompt for learned in unpack(self.kept, "learned", Learned)]

    def _under(self, images: Sequence[Image], module: Tensor) -> Tensor:
        return self.bank.instructed(images, [module], torch.zeros(len(images), dtype=torch.long))

    def _logits(self, name: str, features: Tensor) -> Tensor:
        means, scatter = next(unpack(self.kept, name, Pooled))
        layer = discriminant(means, scatter / self.kept["images"].sum(), self.config.shrinkage)
        return classify([layer], features)
