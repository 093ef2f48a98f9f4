"""The bounds: training the whole network task after task, or on all tasks at once."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.backbone.bank import fingerprint
from hidekit.core.hardware import generator
from hidekit.core.settings import Count, Positive
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config, Load
from hidekit.methods.heads import WithHead
from hidekit.methods.optimiser import Choice, Optimiser, Terms
from hidekit.methods.presets import SHORTHAND
from hidekit.methods.trainer import Batch, passes_in_training

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

_NETWORK = "network."
PASSES = 3.2  # Of a step that also finds the weights' gradients.


class FirstTask:
    """How an untrained backbone learns it."""

    first_epochs: Count | None = None
    first_lr: Positive = 0.0005


def apg_batch(size: int) -> dict[str, Any]:
    """APG's released rates are 0.001 for a batch of 1,024."""
    return {"batch_size": size} | dict.fromkeys(("lr", "head_lr"), 0.001 * size / 1024)


def from_scratch(config: Config) -> bool:
    return SHORTHAND["scratch"](vars(config))


def first_stage(config: Any) -> Config:
    epochs = config.first_epochs or config.epochs
    return replace(config, epochs=epochs, lr=config.first_lr, head_lr=config.first_lr)


class WholeNetwork(WithHead):
    """A method that trains its own copy of the backbone."""

    recipes = {
        "small": {"optimiser": "adam"},  # SGD ruins DINOv2's patch embedding before all else moves.
        "small scratch": {"first_lr": 0.001, "first_epochs": 15},
        "published scratch": {"epochs": 100, "first_epochs": 450, "optimiser": "adam"}
        | apg_batch(256),
        "published scratch data=cifar100": {"first_epochs": 750},
        "published scratch data=imagenet100": apg_batch(512),
    }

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
        optimiser = Optimiser(groups, bank.precision, config.optimiser, True, config.clip)
        self.minimise(task, loss, optimiser, config=config, passes=PASSES)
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
    def cost_in_passes(cls, config: Config, load: Load) -> float:
        first = (config.first_epochs or 0) * from_scratch(config)
        share = (
            1
            if "all at once" in cls.capabilities
            else 0.5
            if config.first_task
            else 1 / config.tasks
        )
        return (
            load.train * (passes_in_training(config, PASSES) + PASSES * first * share)
            + load.retested
        )


class FineTune(WholeNetwork):
    """The lower bound: nothing guards what earlier tasks taught."""

    name, title, colour = "finetune", "Fine-tuning (new logits)", "#661100"
    capabilities = ("scratch",)

    class Settings(Choice, FirstTask):
        train_logits: Literal["task", "seen"] = "task"

    recipes = {
        "small pretrained": {"lr": 1e-6},
        "small scratch scale=laptop": {"lr": 1e-5},
        "published pretrained": {"lr": 0.001, "head_lr": 0.001, "epochs": 20},
    }

    def learn(self, task: Task) -> None:
        self.descend(task, task.classes.start if self.config.train_logits == "task" else 0)

    @classmethod
    def variant_title(cls, config: Config) -> str:
        return cls.title if config.train_logits == "task" else "Fine-tuning (all logits)"


class Joint(WholeNetwork):
    """The upper bound: one training on every class. Each stage scores the classes seen by then."""

    name, title, colour = "joint", "Joint training", "#000000"
    capabilities = ("scratch", "all at once")

    class Settings(Choice, FirstTask):
        pass

    recipes = {
        "small pretrained": {"lr": 1e-5},
        "published pretrained": {"lr": 1e-4, "head_lr": 0.01, "epochs": 30},
    }

    def learn(self, task: Task) -> None:
        if not self.kept:
            self.descend(task, 0)

    def score(self, features: Tensor) -> Tensor:
        return super().score(features)[:, : sum(self.task_sizes)]

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.bank.fixed(images, fingerprint(self._saved()), lambda x: self.network(x))
