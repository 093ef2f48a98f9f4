"""The bounds: training the whole network task after task, or on all tasks at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.backbone.bank import fingerprint
from hidekit.backbone.weights import UNTRAINED
from hidekit.core.hardware import generator
from hidekit.core.settings import Count, Positive
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config, without
from hidekit.methods.heads import WithHead
from hidekit.methods.optimiser import Terms
from hidekit.methods.presets import Situation, Values
from hidekit.methods.trainer import Batch, ChosenOptimiser, Loop

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

_NETWORK = "network."
PASSES = 3.2  # Of a step that also finds the weights' gradients.


@dataclass
class FromScratch(Loop):
    """The settings of a method that can also start from an untrained backbone."""

    first_epochs: Count | None = None
    first_lr: Positive = 0.0005

    def set_defaults(self, case: Situation) -> None:
        super().set_defaults(case)
        if case.scratch and case.published:  # APG's released configurations.
            self.epochs, self.first_epochs = 100, 750 if case.data == "cifar100" else 450
            self.set_apg_batch(512 if case.data == "imagenet100" else 256)
        elif case.scratch:
            self.first_lr, self.first_epochs = 0.001, 15

    def set_apg_batch(self, size: int) -> None:
        """APG's released rates are 0.001 for a batch of 1,024."""
        self.batch_size = size
        self.lr = self.head_lr = 0.001 * size / 1024


def from_scratch(config: Config) -> bool:
    return config.backbone in UNTRAINED


def first_stage(config: Config) -> Config:
    epochs = config.first_epochs or config.epochs
    return config.replace(epochs=epochs, lr=config.first_lr, head_lr=config.first_lr)


class WholeNetwork(WithHead):
    """A method that trains its own copy of the backbone.

    At the small scales it uses Adam: SGD ruins DINOv2's patch embedding before all else moves.
    """

    @cached_property
    def network(self) -> "Backbone":
        network = self.bank.load_backbone(trainable=True)
        if saved := self._saved():
            network.vit.load_state_dict({k.removeprefix(_NETWORK): v for k, v in saved.items()})
        return network

    def descend(self, task: Task, first_class: int) -> None:
        """Train the network, and the head from `first_class` on, by cross-entropy over those."""
        config, bank, network = self.config, self.bank, self.network
        if from_scratch(config) and task.index == 0:
            config = first_stage(config)
        random, classes = generator(config.seed, "head", task.index), len(task.classes)
        self.append("weight", 1e-4 * torch.randn(classes, network.width, generator=random))
        self.append("bias", torch.zeros(classes))
        weight, bias = (
            self.kept[name][first_class:].to(bank.device, copy=True).requires_grad_()
            for name in ("weight", "bias")
        )

        def loss(batch: Batch) -> Terms:
            logits = F.linear(network(batch.pixels, tokens=batch.tokens), weight, bias)
            labels = batch.labels + task.classes.start - first_class
            return {"cross-entropy": F.cross_entropy(logits, labels)}

        groups = [(list[Tensor](network.parameters()), config.lr), ([weight, bias], config.head_lr)]
        self.minimise(task, loss, self.optimiser(groups, fused=True), config=config, passes=PASSES)
        for name, rows in (("weight", weight), ("bias", bias)):
            self.kept[name] = torch.cat([self.kept[name][:first_class], rows.detach().cpu()])
        self.keep_network()

    @property
    def backbone(self) -> "Backbone":
        return self.network

    def keep_network(self) -> None:
        state = self.network.vit.state_dict()
        self.kept |= {_NETWORK + key: value.cpu() for key, value in state.items()}

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.extract(images, self.network)

    def _saved(self) -> State:
        return {key: value for key, value in self.kept.items() if key.startswith(_NETWORK)}

    @classmethod
    def training_name(cls, config: Config, named: Values) -> Values:
        named = super().training_name(config, named)
        return named if from_scratch(config) else without(named, "first_epochs", "first_lr")

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        first = (config.first_epochs or 0) * (0.5 if config.first_task else 1 / config.tasks)
        return PASSES * (config.epochs + first), super().passes_per_image(config)[1]


class FineTune(WholeNetwork):
    """The lower bound: nothing guards what earlier tasks taught."""

    name, title, colour = "finetune", "Fine-tuning (new logits)", "#661100"

    @dataclass
    class Settings(ChosenOptimiser, FromScratch):
        train_logits: Literal["task", "seen"] = "task"

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.scratch:
                if case.scale == "laptop" and not case.published:
                    self.lr = 1e-5
            elif case.published:
                self.optimiser, self.lr, self.head_lr, self.epochs = "sgd", 0.001, 0.001, 20
            else:
                self.lr = 1e-6

    def learn(self, task: Task) -> None:
        self.descend(task, task.classes.start if self.config.train_logits == "task" else 0)

    @classmethod
    def needs_two_classes(cls, config: Config) -> bool:
        return config.train_logits == "task"

    @classmethod
    def variant_title(cls, config: Config) -> str:
        return cls.title if config.train_logits == "task" else "Fine-tuning (all logits)"


class Joint(WholeNetwork):
    """The upper bound: one training on every class. Each stage scores the classes seen by then."""

    name, title, colour = "joint", "Joint training", "#000000"

    @dataclass
    class Settings(ChosenOptimiser, FromScratch):
        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.published and not case.scratch:
                self.optimiser, self.lr, self.head_lr, self.epochs = "sgd", 1e-4, 0.01, 30
            elif not case.scratch:
                self.lr = 1e-5

    def learn(self, task: Task) -> None:
        """`task` holds every class, so all is learned at the first stage."""
        if not self.kept:
            self.descend(task, 0)

    def score(self, features: Tensor) -> Tensor:
        return super().score(features)[:, : sum(self.task_sizes)]

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.bank.fixed(images, fingerprint(self._saved()), lambda x: self.network(x))
