"""HiDe+: one LoRA for all tasks, and a Gaussian for each class under it.

A task trains a copy of the LoRA, which then moves only part of the way to that copy, and ever less.
So the features settle, and the old classes' Gaussians can follow what drift is left.

The other values of `routing` are ablations. `first` and `both` keep Gaussians under the first
task's LoRA, where they stay exact. `corrected`, `latest` and `frozen` have HiDe-Prompt's shape: one
discriminant picks a task, and another reads the features under that task's LoRA.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.settings import Count, Readout, Share, Weight
from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods.base import Config, Prediction, pack, unpack, without
from hidekit.methods.heads import Pooled, discriminant, pool, shrunk
from hidekit.methods.hide.wtp import Learned, WithinTask
from hidekit.methods.layers import Layers
from hidekit.methods.presets import Situation
from hidekit.methods.statistics import ClassStatistics, Mixtures, summarise

_RIDGE = 3  # On the drift, in units of the features' mean squared spread.
# The readouts without a router, and the tasks under whose modules each keeps its Gaussians.
_VIEWS = {"merged": {"latest": -1}, "first": {"first": 0}, "both": {"first": 0, "latest": -1}}
_ROUTINGS = {
    "both": "two modules",
    "first": "first module",
    "corrected": "routed",
    "latest": "uncorrected",
    "frozen": "frozen router",
}
Routing = Literal["merged", "first", "both", "corrected", "latest", "frozen"]


def drift(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    """The map x·M + b that takes one task's features from `before` to `after`, as M and b.

    Ridge regression holds it near the identity in directions that the task does not show.
    """
    start, end = before.double().mean(0), after.double().mean(0)
    centred, eye = before - start, torch.eye(len(start), dtype=torch.float64)
    gram = centred.T @ centred
    ridge = _RIDGE * gram.trace() / len(gram) + 1e-12
    matrix = eye + torch.linalg.solve(gram + ridge * eye, centred.T @ (after - end - centred))
    return matrix, end - start @ matrix


def gaussians(classes: Mixtures, weight: float, shrinkage: float) -> Callable[[Tensor], Tensor]:
    """Log-likelihoods, less a term that all classes share.

    A class's covariance is the shrunk mean of all, plus `weight` times its own FᵀF. Once the former
    is whitened away, Woodbury's identity needs only a matrix of the size of F's rows.
    """
    white = torch.linalg.cholesky(shrunk(classes.within(), shrinkage)).inverse().T
    centre = classes.means.double().mean(0)
    means = (classes.means - centre) @ white
    factors = weight**0.5 * classes.factors.double() @ white
    lower = torch.linalg.cholesky(torch.eye(factors.shape[1]) + factors @ factors.mT)
    axes = torch.linalg.solve_triangular(lower, factors, upper=False)  # [C, rank, width]
    bias = -means.square().sum(1) / 2 - lower.diagonal(dim1=1, dim2=2).log().sum(1)

    def score(features: Tensor) -> Tensor:
        x = (features - centre) @ white
        along = [((x - mean) @ a.T).square().sum(1) for mean, a in zip(means, axes, strict=True)]
        return x @ means.T + bias + torch.stack(along, dim=1) / 2

    return score


class HiDePlus(WithinTask):
    name, title, colour = "hide+", "HiDe+", "#EE3377"
    shapes_model = ("routing",)

    @dataclass
    class Settings(WithinTask.Settings):
        damping: Weight = 0.0
        trained_tasks: Count | None = None
        routing: Readout[Routing] = "corrected"
        blend: Readout[bool] = True
        shrinkage: Readout[Share] = 0.3
        class_covariance: Readout[Weight] = 0.1

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.module, self.lr, self.schedule = "lora", 0.001, "cosine"
            if case.scenario != "task":  # A given task names its module, which may be its own.
                self.damping, self.ensemble = 0.5, "none"
                if self.blend:
                    self.routing = "merged"
            if case.tuned and case.backbone == "dinov2-small":
                self.head_lr = 0.003
            if case.tuned and case.backbone in ("sup-21k", "augreg-21k"):
                self.lr = 0.003

    def learn(self, task: Task) -> None:
        stopped = task.index >= (self.config.trained_tasks or math.inf)
        learned = self.learned[-1] if stopped else self.reuse(task) or self._merge(task)
        self.learned.append(learned)
        self.kept |= pack("learned", self.learned)
        if not self._views:
            return self._learn_router_and_head(task)
        for view, module in self._views.items():
            old = list(unpack(self.kept, view, ClassStatistics))
            if old and view == "latest" and not stopped:
                matrix, shift = (part.float() for part in self._drift(task))
                old = [
                    c._replace(centres=c.centres @ matrix + shift, factor=c.factor @ matrix)
                    for c in old
                ]
            new = task.by_class(self._under(module, task.images))
            self.kept |= pack(view, old + [summarise(rows, "covariance") for rows in new])

    def features(self, images: Sequence[Image]) -> Tensor:
        """Under the module that is read, or under both, side by side."""
        if not self._views:
            return self.prediction(images).features
        return torch.cat([self._under(module, images) for module in self._views.values()], dim=1)

    def score(self, features: Tensor) -> Tensor:
        """The sum over √width, which keeps the softmax from being far too sure."""
        parts = features.cpu().chunk(len(self._views), dim=1)
        logits = [score(x) for score, x in zip(self._gaussians, parts, strict=True)]
        return torch.stack(logits).sum(0) / parts[0].shape[1] ** 0.5

    def prediction(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        if self._views:
            return super().prediction(images)
        routing = self._logits("router", self._routed_on(images))
        tasks = class_tasks(self.task_sizes)[routing.argmax(1)]
        if self.config.scenario == "task" and true_tasks is not None:
            tasks = true_tasks
        logits = self._logits("head", features := self.features_in_tasks(images, tasks))
        return Prediction((logits + routing) / 2 if self.config.blend else logits, tasks, features)

    @property
    def _views(self) -> dict[str, int]:
        return _VIEWS.get(self.config.routing, {})

    @cached_property
    def _gaussians(self) -> list[Callable[[Tensor], Tensor]]:
        config, cpu = self.config, torch.device("cpu")
        each = (Mixtures([*unpack(self.kept, view, ClassStatistics)], cpu) for view in self._views)
        return [gaussians(classes, config.class_covariance, config.shrinkage) for classes in each]

    def _merge(self, task: Task) -> Learned:
        """M ← M + α·(trained − M), where α = t^−damping in task t."""
        trained = self.wtp(task)
        if not self.learned or not self.config.damping:
            return trained
        merged = self.prompts[-1].lerp(trained.prompt, (task.index + 1) ** -self.config.damping)
        return trained._replace(prompt=merged, own=merged)

    def _under(self, module: int, images: Sequence[Image]) -> Tensor:
        return self.bank.instructed(images, [self.prompts[module]])

    def _drift(self, task: Task) -> tuple[Tensor, Tensor]:
        return drift(self._under(-2, task.images), self._under(-1, task.images))

    def _learn_router_and_head(self, task: Task) -> None:
        router, head = (next(unpack(self.kept, name, Pooled), None) for name in ("router", "head"))
        if router and self.config.routing == "corrected":
            matrix, shift = self._drift(task)
            router = Pooled(router.means @ matrix + shift, matrix.T @ router.scatter @ matrix)
        self.kept |= pack("router", [pool(router, task, self._routed_on(task.images))])
        self.kept |= pack("head", [pool(head, task, self._under(-1, task.images))])
        self.append("images", torch.tensor([len(task.images)]))

    def _routed_on(self, images: Sequence[Image]) -> Tensor:
        frozen = self.config.routing == "frozen"
        return self.bank.uninstructed(images) if frozen else self._under(-1, images)

    def _logits(self, name: str, features: Tensor) -> Tensor:
        means, scatter = next(unpack(self.kept, name, Pooled))
        layer = discriminant(means, scatter / self.kept["images"].sum(), self.config.shrinkage)
        return Layers([layer])(features)

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.routing in _VIEWS and not config.blend:
            raise HidekitError(f"routing={config.routing} has no second head; leave blend at true.")

    @classmethod
    def training_name(cls, config: Config, named: dict[str, Any]) -> dict[str, Any]:
        if (config.trained_tasks or math.inf) >= config.tasks and not config.continues:
            named = without(named, "trained_tasks")
        return super().training_name(config, named)

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        train, test = super().passes_per_image(config)
        trained = min(config.trained_tasks or config.tasks, config.tasks)
        if trained < config.tasks:  # Once the LoRA stops changing, an image needs only one pass.
            share = trained / config.tasks
            train = 1 + (train - 1) * share
            test = 1 + (test - 1) * share * (trained - 1) / (config.tasks - 1)
        if config.routing in ("merged", "both", "corrected"):
            train += (trained - 1) / config.tasks  # For the drift map, under the earlier LoRA.
        if config.routing in ("both", "frozen"):
            train += 1  # Under the first LoRA, or under none.
        return train, 1 if config.routing == "first" else test

    @classmethod
    def variant_title(cls, config: Config) -> str:
        parts = [cls.title]
        if config.routing in _ROUTINGS:
            parts.append(_ROUTINGS[config.routing])
        if not config.damping and config.scenario != "task":
            parts.append("undamped")
        if not config.blend:
            parts.append("no blend")
        if config.routing in _VIEWS and not config.class_covariance:
            parts.append("one covariance")
        return ", ".join(parts)
