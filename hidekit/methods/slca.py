"""Slow Learner with Classifier Alignment (Zhang et al., 2023, arXiv:2303.05118).

The whole network learns at a far lower rate than the head. After each task but the first, a copy
of the head is aligned on samples from every class's Gaussian. The copy predicts; the next task
continues from the original.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import generator, send
from hidekit.core.settings import Positive, Readout
from hidekit.data.stream import Task, class_tasks
from hidekit.methods.base import pack, unpack
from hidekit.methods.finetune import WholeNetwork
from hidekit.methods.layers import Layers, Linear
from hidekit.methods.optimiser import Optimiser
from hidekit.methods.presets import Situation
from hidekit.methods.statistics import ClassStatistics, Mixtures, summarise
from hidekit.methods.trainer import ChosenOptimiser, Loop

_EPOCHS, _SAMPLES, _BATCH, _TEMPERATURE = 5, 256, 256, 0.1
_PUBLISHED_LENGTH = 1.75  # Of one task's rows: 10 by 768 entries with a deviation of 0.02.


class SLCA(WholeNetwork):
    name, title, colour = "slca", "SLCA", "#44AA99"

    @dataclass
    class Settings(ChosenOptimiser, Loop):
        align_lr: Readout[Positive] = 0.01

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.published:
                self.optimiser, self.schedule, self.lr, self.head_lr = "sgd", "step", 1e-4, 0.01
            else:
                self.lr = 1e-6

    def learn(self, task: Task) -> None:
        self.descend(task, task.classes.start)
        classes = list(unpack(self.kept, "classes", ClassStatistics))
        classes += [summarise(f, "covariance") for f in task.by_class(self.features(task.images))]
        head = Linear(self.kept["weight"], self.kept["bias"])
        aligned = self._align(head, classes, self.task_sizes) if task.index else head
        self.kept |= pack("classes", classes) | pack("aligned", [aligned])

    def score(self, features: Tensor) -> Tensor:
        return Layers(unpack(self.kept, "aligned", Linear))(features)

    def _align(self, head: Linear, classes: list[ClassStatistics], sizes: list[int]) -> Linear:
        device, stage = self.bank.device, f"alignment of task {len(sizes)}"
        shares = mean_shares(sizes)
        shrunk = [c._replace(centres=c.centres * s) for c, s in zip(classes, shares, strict=True)]
        gaussians, random = Mixtures(shrunk, device), generator(self.config.seed, "ca", len(sizes))
        labels = torch.arange(len(classes), device=device).repeat_interleave(_SAMPLES)
        # The loss ignores the head's length, but its steps grow as the head shrinks. A briefly
        # trained head is therefore lengthened to where the published one starts.
        longer = (_PUBLISHED_LENGTH * len(sizes) ** 0.5 / head.weight.norm()).clamp(min=1)
        copy = [(tensor * longer).to(device).requires_grad_() for tensor in head]
        optimiser = Optimiser([(copy, self.config.align_lr)], "fp32", "sgd")
        for epoch in range(_EPOCHS):
            samples = gaussians.sample(_SAMPLES, random).flatten(0, 1)
            for rows in send(torch.randperm(len(labels), generator=random), device).split(_BATCH):
                loss = normalised_loss(F.linear(samples[rows], *copy), labels[rows], sizes)
                optimiser.step([{"alignment": loss}], (1 + math.cos(math.pi * epoch / _EPOCHS)) / 2)
            progress.advance(stage, 0)
        if not all(tensor.isfinite().all() for tensor in copy):
            raise HidekitError(f"The loss is not finite in {stage}; lower align_lr.")
        return Linear(*(tensor.detach().cpu() for tensor in copy))


def mean_shares(task_sizes: list[int]) -> Tensor:
    """0.9 + 0.1·i/t for each class of task i: older means have drifted more, and shrink more."""
    return 0.9 + 0.1 * (class_tasks(task_sizes) + 1) / len(task_sizes)


def normalised_loss(logits: Tensor, labels: Tensor, task_sizes: list[int]) -> Tensor:
    """Cross-entropy of logits divided by a tenth of the mean of their per-task norms."""
    norms = torch.stack([part.norm(dim=1) for part in logits.split(task_sizes, dim=1)]).mean(0)
    return F.cross_entropy(logits / (_TEMPERATURE * (norms[:, None] + 1e-7)), labels)
