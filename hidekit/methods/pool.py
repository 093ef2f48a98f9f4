"""What L2P, DualPrompt and CODA-Prompt share: an image's query builds its prompt from a pool."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.hardware import generator
from hidekit.methods.base import Kept, State
from hidekit.methods.trainer import Batch, Optimiser, step_cost, train

_HEAD = ("weight", "bias")


class Instruction(NamedTuple):
    """A batch's prompts, as the backbone takes them, and what the method adds to the loss."""

    prefix: Tensor | list[Tensor] | None = None
    inputs: Tensor | None = None
    penalty: Tensor | float = 0.0


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """[images, keys]"""
    return F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T


def uniform(*shape: int, random: torch.Generator) -> Tensor:
    """U(-1, 1)"""
    return 2 * torch.rand(shape, generator=random) - 1


class Pool(Kept):
    """The query is the uninstructed feature. One head reads the instructed class token."""

    @abstractmethod
    def grow(self, task: Task, width: int, random: torch.Generator) -> dict[str, int]:
        """Add the task's tensors to `kept`, and give the first row of each that it trains."""

    @abstractmethod
    def instruct(self, pool: State, queries: Tensor, training: bool) -> Instruction: ...

    @abstractmethod
    def select(self, pool: State, queries: Tensor) -> Tensor:
        """Each image's weight on each member of the pool at test time: [images, members, ...]."""

    def selection(self, images: Sequence[Image]) -> Tensor:
        return self.select(self.kept, self.bank.uninstructed(images))

    def learn(self, task: Task) -> None:
        config, bank, classes = self.config, self.bank, len(task.classes)
        width = bank.backbone.width
        self.append("task_sizes", torch.tensor([classes]))
        self.append("weight", torch.zeros(classes, width))
        self.append("bias", torch.zeros(classes))
        first = self.grow(task, width, generator(config.seed, "pool", task.index))
        first |= dict.fromkeys(_HEAD, task.classes.start)
        old = {name: self.kept[name][:row].to(bank.device) for name, row in first.items()}
        new = {
            name: self.kept[name][row:].to(bank.device, copy=True).requires_grad_()
            for name, row in first.items()
        }
        plain = bank.uninstructed(task.images).to(bank.device) if config.query == "plain" else None

        def joined() -> State:
            return {name: torch.cat([old[name], new[name]]) for name in first}

        def loss(batch: Batch) -> Tensor:
            queries = bank.backbone(batch.pixels) if plain is None else plain[batch.rows]
            return self.loss(joined(), queries, batch, task.classes.start)

        prompts = [tensor for name, tensor in new.items() if name not in _HEAD]
        groups = [(prompts, config.lr), ([new[name] for name in _HEAD], config.head_lr)]
        optimiser = Optimiser(groups, bank.precision)
        train(task, loss, optimiser, config, bank.backbone, f"task {task.index + 1}")
        self.kept |= {name: tensor.detach().cpu() for name, tensor in joined().items()}

    def loss(self, pool: State, queries: Tensor, batch: Batch, first_class: int) -> Tensor:
        """Cross-entropy over the current task's classes, plus the method's penalty."""
        prefix, inputs, penalty = self.instruct(pool, queries, training=True)
        features = self.bank.backbone(batch.pixels, prefix, inputs=inputs, tokens=batch.tokens)
        logits = F.linear(features, pool["weight"][first_class:], pool["bias"][first_class:])
        return F.cross_entropy(logits, batch.labels) + penalty

    def features(self, images: Sequence[Image]) -> Tensor:
        bank = self.bank
        pool = {name: tensor.to(bank.device) for name, tensor in self.kept.items()}

        def forward(pixels: Tensor, queries: Tensor) -> Tensor:
            prefix, inputs, _ = self.instruct(pool, queries.to(bank.device), training=False)
            return bank.backbone(pixels, prefix, inputs=inputs)

        return bank.passing(images, forward, bank.uninstructed(images))

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        config = self.config
        step = step_cost(config) + (config.query == "augmented")
        queried = [*task.images, *test_images] if config.query == "plain" else test_images
        tested = len(test_images) * max(1, config.tasks - task.index)  # Again after each task.
        return self.bank.missing(queried, None) + len(task.images) * step * config.epochs + tested
