"""A readout: a router and a head, fitted to what is remembered of the tasks so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.config import Config
from hidekit.data.stream import class_tasks
from hidekit.hardware import generator
from hidekit.readout.heads import Classifier, Linear, align, classify, discriminant
from hidekit.readout.statistics import ClassStatistics, Mixtures


class Learned(NamedTuple):
    """What training on one task yields. No readout setting affects it."""

    prompt: Tensor  # p_t, or another module: [blocks, parts, rows, width]
    own: Tensor  # e_t, which later prompts inherit
    weight: Tensor  # The task's rows of the head: [classes, width]
    bias: Tensor
    key: Tensor  # [width]
    means: Tensor  # Instructed class means, for later tasks' CR: [classes, width]


class Memory(NamedTuple):
    """All that is kept of one task."""

    learned: Learned
    uninstructed: list[ClassStatistics]
    instructed: list[ClassStatistics]


@dataclass(frozen=True)
class Readout:
    """Scores tasks from uninstructed features, and classes from instructed ones."""

    config: Config
    task_sizes: list[int]
    router: Classifier  # Empty where the true task is given.
    head: Classifier

    def task_logits(self, uninstructed: Tensor) -> Tensor:
        """[N, tasks]. Keys score by cosine; a router over classes scores a task by its best one."""
        if self.config.router == "keys":
            uninstructed = F.normalize(uninstructed, dim=1)
        logits = classify(self.router, uninstructed)
        if logits.shape[1] == len(self.task_sizes):
            return logits
        return torch.stack([part.amax(1) for part in logits.split(self.task_sizes, dim=1)], dim=1)

    def class_logits(self, instructed: Tensor, tasks: Tensor) -> Tensor:
        """[N, classes], from features under the prompts of `tasks` [N]."""
        logits = classify(self.head, instructed)
        if self.config.head == "per-task":
            logits[class_tasks(self.task_sizes) != tasks[:, None]] = -torch.inf
        return logits


def fit_router(config: Config, memories: Sequence[Memory], device: torch.device) -> Classifier:
    if config.router == "true":
        return []
    if config.router == "keys":
        keys = torch.stack([memory.learned.key for memory in memories])
        return [Linear(keys, torch.zeros(len(keys)))]
    classes = Mixtures([c for memory in memories for c in memory.uninstructed], device)
    if config.router == "lda":
        return [discriminant(classes.means, classes.within(), config.shrinkage)]
    tasks = class_tasks([len(memory.uninstructed) for memory in memories])
    targets = tasks if config.tii_head == "tasks" else torch.arange(len(tasks))
    hidden = 2 * classes.means.shape[1] if config.tii_head == "mlp" else 0
    random = generator(config.seed, "tii", len(memories))
    return align(classes, targets, config, random, f"TII of task {len(memories)}", hidden)


def fit_head(config: Config, memories: Sequence[Memory], device: torch.device) -> Classifier:
    if config.head in ("trained", "per-task"):
        weight = torch.cat([memory.learned.weight for memory in memories])
        return [Linear(weight, torch.cat([memory.learned.bias for memory in memories]))]
    classes = Mixtures([c for memory in memories for c in memory.instructed], device)
    if config.head == "lda":
        return [discriminant(classes.means, classes.within(), config.shrinkage)]
    random = generator(config.seed, "tap", len(memories))
    targets = torch.arange(len(classes.means))
    return align(classes, targets, config, random, f"TAP of task {len(memories)}")


def fit_readout(config: Config, memories: Sequence[Memory], device: torch.device) -> Readout:
    """The readout after the last of `memories`. It does not depend on earlier readouts."""
    sizes = [len(memory.learned.bias) for memory in memories]
    router, head = fit_router(config, memories, device), fit_head(config, memories, device)
    return Readout(config, sizes, router, head)
