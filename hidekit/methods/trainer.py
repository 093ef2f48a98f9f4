"""The training loop: the only place where the backbone runs with gradients."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from hidekit import progress
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import augment, stack
from hidekit.data.stream import Task
from hidekit.errors import HidekitError
from hidekit.hardware import generator

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's pixels and its labels within the task."""


def step_cost(config: Config) -> float:
    """Forward passes per training image: a frozen backbone's backward pass costs about one more."""
    return 2.2 * config.keep_patches


class Optimiser:
    """Adam with gradients clipped at norm 1, and loss scaling in fp16."""

    def __init__(self, groups: list[tuple[list[Tensor], float]], precision: str) -> None:
        self.parameters = [tensor for tensors, _ in groups for tensor in tensors]
        self.adam = torch.optim.Adam([{"params": tensors, "lr": lr} for tensors, lr in groups])
        self.scaler = torch.GradScaler(self.parameters[0].device.type, enabled=precision == "fp16")
        self._rates = [lr for _, lr in groups]

    def step(self, loss: Tensor, rate: float = 1.0) -> None:
        """Descend `loss` at `rate` times the learning rates."""
        for group, lr in zip(self.adam.param_groups, self._rates, strict=True):
            group["lr"] = lr * rate
        self.adam.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.adam)
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.scaler.step(self.adam)
        self.scaler.update()


def train(
    task: Task, loss: Loss, optimiser: Optimiser, config: Config, bank: Bank, stage: str
) -> None:
    """Minimise `loss` over the task's augmented images, which stay on the device as uint8."""
    pixels = stack(task.images, config.image_size).to(bank.device)
    labels = (task.labels - task.classes.start).to(bank.device)
    random = generator(config.seed, "batches", task.index)
    steps = math.ceil(len(pixels) / config.batch_size)
    for epoch in range(config.epochs):
        total = torch.zeros((), device=bank.device)
        order = torch.randperm(len(pixels), generator=random).to(bank.device)
        for step, rows in enumerate(order.split(config.batch_size)):
            value = loss(augment(pixels[rows], config.crop, config.flip, random), labels[rows])
            done = (epoch * steps + step) / (config.epochs * steps)
            cosine = (1 + math.cos(math.pi * done)) / 2
            optimiser.step(value, cosine if config.schedule == "cosine" else 1.0)
            total += value.detach()
            progress.advance(stage, step_cost(config) * len(rows))
        # Once an epoch, since reading a value makes the host wait for a GPU.
        if not all(tensor.isfinite().all() for tensor in [total, *optimiser.parameters]):
            raise HidekitError(
                f"The loss is not finite in {stage}, epoch {epoch + 1}; "
                "lower lr, head_lr or cr_weight, or set precision to fp32."
            )
