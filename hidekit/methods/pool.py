"""What L2P, DualPrompt and CODA-Prompt share: an image's query builds its prompt from a pool."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.hardware import generator, send
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config
from hidekit.methods.heads import WithHead, new_head
from hidekit.methods.optimiser import Terms
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import STEP_PASSES, Batch, Loop


class Instruction(NamedTuple):
    """A batch's prompts, as the backbone takes them, and what the method adds to the loss."""

    prefix: Tensor | list[Tensor] | None
    inputs: Tensor | None
    penalty: Terms


class Pool(WithHead):
    """The query is the uninstructed feature. One head reads the instructed class token."""

    @dataclass
    class Settings(Loop):
        query: Literal["augmented", "plain"] = "augmented"

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.query = "augmented" if case.published else "plain"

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
        config, bank, head = self.config, self.bank, new_head(self, task)
        first = self.grow(task, bank.backbone.width, generator(config.seed, "pool", task.index))
        old = {name: self.kept[name][:row].to(bank.device) for name, row in first.items()}
        new = {
            name: self.kept[name][row:].to(bank.device, copy=True).requires_grad_()
            for name, row in first.items()
        }
        plain = bank.uninstructed(task.images).to(bank.device) if config.query == "plain" else None

        def joined() -> State:
            return {name: torch.cat([old[name], new[name]]) for name in first}

        def loss(batch: Batch) -> Terms:
            queries = bank.backbone(batch.pixels) if plain is None else plain[batch.rows]
            prefix, inputs, penalty = self.instruct(joined(), queries, training=True)
            features = bank.backbone(batch.pixels, prefix, inputs=inputs, tokens=batch.tokens)
            logits = F.linear(features, *head)
            return {"cross-entropy": F.cross_entropy(logits, batch.labels)} | penalty

        groups = [([*new.values()], config.lr), ([*head], config.head_lr)]
        passes = STEP_PASSES + 1 if plain is None else STEP_PASSES
        self.minimise(task, loss, self.optimiser(groups), passes=passes)
        self.kept |= {name: tensor.detach().cpu() for name, tensor in joined().items()}
        self.keep_head(head)

    def features(self, images: Sequence[Image]) -> Tensor:
        bank = self.bank
        pool = {name: send(tensor, bank.device) for name, tensor in self.kept.items()}

        def forward(pixels: Tensor, queries: Tensor) -> Tensor:
            prefix, inputs, _ = self.instruct(pool, send(queries, bank.device), training=False)
            return bank.backbone(pixels, prefix, inputs=inputs)

        return bank.passing(images, forward, bank.uninstructed(images))

    @classmethod
    def needs_two_classes(cls, config: Config) -> bool:
        return True
