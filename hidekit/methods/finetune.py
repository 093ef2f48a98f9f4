"""The bounds: training the whole network task after task, or on all tasks at once."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.bank import fingerprint
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.hardware import generator
from hidekit.methods.base import Kept, State
from hidekit.methods.trainer import Batch, Optimiser, first_stage, step_cost, train

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

_NETWORK = "network."


class WholeNetwork(Kept):
    """A method that trains its own copy of the backbone."""

    @cached_property
    def network(self) -> "Backbone":
        network = self.bank.load_backbone(trainable=True)
        if saved := self._saved():
            network.vit.load_state_dict({k.removeprefix(_NETWORK): v for k, v in saved.items()})
        return network

    def descend(self, task: Task, first_class: int) -> None:
        """Train the network, and the head from `first_class` on, by cross-entropy over those."""
        config, bank, network = self.config, self.bank, self.network
        if config.from_scratch and task.index == 0:
            config = first_stage(config)
        random = generator(config.seed, "head", task.index)
        self.append(
            "weight", 1e-4 * torch.randn(len(task.classes), network.width, generator=random)
        )
        self.append("bias", torch.zeros(len(task.classes)))
        weight, bias = (
            self.kept[name][first_class:].to(bank.device, copy=True).requires_grad_()
            for name in ("weight", "bias")
        )

        def loss(batch: Batch) -> Tensor:
            logits = F.linear(network(batch.pixels, tokens=batch.tokens), weight, bias)
            return F.cross_entropy(logits, batch.labels + task.classes.start - first_class)

        groups = [(list[Tensor](network.parameters()), config.lr), ([weight, bias], config.head_lr)]
        optimiser = Optimiser(groups, bank.precision, config.optimiser, fused=True)
        train(task, loss, optimiser, config, network, f"task {task.index + 1}")
        for name, rows in (("weight", weight), ("bias", bias)):
            self.kept[name] = torch.cat([self.kept[name][:first_class], rows.detach().cpu()])
        self.keep_network()

    def keep_network(self) -> None:
        state = self.network.vit.state_dict()
        self.kept |= {_NETWORK + key: value.cpu() for key, value in state.items()}

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.bank.passing(images, lambda pixels, _: self.network(pixels))

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        training = len(task.images) * step_cost(self.config) * self.config.epochs
        return training + len(test_images) * max(1, self.config.tasks - task.index)

    def _saved(self) -> State:
        return {key: value for key, value in self.kept.items() if key.startswith(_NETWORK)}


class FineTune(WholeNetwork):
    """The lower bound: nothing guards what earlier tasks taught."""

    def learn(self, task: Task) -> None:
        self.append("task_sizes", torch.tensor([len(task.classes)]))
        self.descend(task, task.classes.start if self.config.train_logits == "task" else 0)


class Joint(WholeNetwork):
    """The upper bound: one training on `everything`. Each stage scores the classes seen by then."""

    everything: Task

    def learn(self, task: Task) -> None:
        self.append("task_sizes", torch.tensor([len(task.classes)]))
        if task.index == 0:
            self.descend(self.everything, 0)

    def score(self, features: Tensor) -> Tensor:
        return super().score(features)[:, : int(self.kept["task_sizes"].sum())]

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.bank.fixed(images, self._name, lambda pixels: self.network(pixels))

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        images = 0 if task.index else len(self.everything.images)
        return images * step_cost(self.config) * self.config.epochs + len(test_images)

    @cached_property
    def _name(self) -> str:
        return fingerprint(self._saved())
