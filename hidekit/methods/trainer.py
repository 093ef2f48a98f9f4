"""The training loop: the only place where the backbone runs with gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam

from hidekit import progress
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import augment, stack
from hidekit.data.stream import Task
from hidekit.errors import HidekitError
from hidekit.hardware import generator


class Batch(NamedTuple):
    pixels: Tensor  # Augmented: [B, 3, size, size]
    labels: Tensor  # Within the task: [B]
    rows: Tensor  # Which of the task's images these are: [B]
    tokens: Tensor | None  # The only tokens that each image keeps, for the backbone.


def step_cost(config: Config) -> float:
    """Forward passes per training image: backward costs about one more, or two for the weights."""
    passes = 3.2 if config.method in ("slca", "finetune", "joint") else 2.2
    return passes * config.keep_patches


def rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """The share of the learning rates that applies at `step`, which counts from 0."""
    epoch = step // steps_per_epoch
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * (step / (config.epochs * steps_per_epoch)))) / 2
    if config.schedule == "quarter-cosine":  # CODA-Prompt's.
        return math.cos(99 * math.pi * epoch / (200 * max(config.epochs - 1, 1)))
    if config.schedule == "step":
        return 0.1 if epoch / config.epochs >= config.decay_at else 1.0
    return 1.0


class Optimiser:
    """Adam with gradients clipped at norm 1, or SGD with momentum and weight decay.

    In fp16 the loss is scaled.
    """

    def __init__(
        self,
        groups: list[tuple[list[Tensor], float]],
        precision: str,
        kind: str = "adam",
        fused: bool | None = None,
    ) -> None:
        self.parameters = [tensor for tensors, _ in groups for tensor in tensors]
        given = [{"params": tensors, "lr": lr} for tensors, lr in groups]
        self.inner = (
            SGD(given, momentum=0.9, weight_decay=5e-4, fused=fused)
            if kind == "sgd"
            else Adam(given, fused=fused)
        )
        self.scaler = torch.GradScaler(self.parameters[0].device.type, enabled=precision == "fp16")
        self._rates = [lr for _, lr in groups]

    def step(self, loss: Tensor, rate: float = 1.0) -> None:
        """Descend `loss` at `rate` times the learning rates."""
        for group, lr in zip(self.inner.param_groups, self._rates, strict=True):
            group["lr"] = lr * rate
        self.inner.zero_grad()
        self.scaler.scale(loss).backward()
        if isinstance(self.inner, Adam):
            self.scaler.unscale_(self.inner)
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.scaler.step(self.inner)
        self.scaler.update()


def train(
    task: Task,
    loss: Callable[[Batch], Tensor],
    optimiser: Optimiser,
    config: Config,
    bank: Bank,
    stage: str,
) -> None:
    """Minimise `loss` over the task's augmented images, which stay on the device as uint8."""
    pixels = stack(task.images, config.image_size).to(bank.device)
    labels = (task.labels - task.classes.start).to(bank.device)
    random = generator(config.seed, "batches", task.index)
    patches = generator(config.seed, "patches", task.index)
    steps = math.ceil(len(pixels) / config.batch_size)
    for epoch in range(config.epochs):
        total = torch.zeros((), device=bank.device)
        order = torch.randperm(len(pixels), generator=random).to(bank.device)
        for step, rows in enumerate(order.split(config.batch_size)):
            view = augment(pixels[rows], config.crop, config.flip, random)
            tokens = bank.backbone.draw_tokens(len(rows), config.keep_patches, patches)
            value = loss(Batch(view, labels[rows], rows, tokens))
            optimiser.step(value, rate(config, epoch * steps + step, steps))
            total += value.detach()
            progress.advance(stage, step_cost(config) * len(rows))
        # Once an epoch, since reading a value makes the host wait for a GPU.
        if not all(tensor.isfinite().all() for tensor in [total, *optimiser.parameters]):
            raise HidekitError(
                f"The loss is not finite in {stage}, epoch {epoch + 1}; "
                "lower lr, head_lr or cr_weight, or set precision to fp32."
            )
