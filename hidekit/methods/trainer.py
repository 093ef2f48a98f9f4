"""The training loop: the only place where the backbone runs with gradients."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from hidekit import progress
from hidekit.config import Config
from hidekit.data.images import augment, stack
from hidekit.data.stream import Task
from hidekit.errors import HidekitError
from hidekit.hardware import generator

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

_COMPILE_FROM = 1_000_000  # Training images in a run, counted once in each epoch.
_OPTIMISERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": Adam,
    "adamw": partial(AdamW, weight_decay=0.05),
    "sgd": partial(SGD, momentum=0.9, weight_decay=5e-4),
}


class Batch(NamedTuple):
    pixels: Tensor  # Augmented: [B, 3, size, size]
    labels: Tensor  # Within the task: [B]
    rows: Tensor  # Which of the task's images these are: [B]
    tokens: Tensor | None  # The only tokens that each image keeps, for the backbone.

    def parts(self, count: int) -> Iterator["Batch"]:
        size = math.ceil(len(self.rows) / count)
        for start in range(0, len(self.rows), size):
            part = slice(start, start + size)
            tokens = None if self.tokens is None else self.tokens[part]
            yield Batch(self.pixels[part], self.labels[part], self.rows[part], tokens)


def step_cost(config: Config) -> float:
    """Forward passes per training image: backward costs about one more, or two for the weights."""
    passes = 3.2 if config.method in ("slca", "finetune", "joint") else 2.2
    if config.method == "apg":  # Only the blocks above the generator, which are about half.
        passes /= 2
    return passes * config.keep_patches


def dropout(x: Tensor, share: float, random: torch.Generator | None) -> Tensor:
    """Dropout that draws from `random`, and is off without one."""
    if random is None:
        return x
    kept = torch.rand(x.shape, generator=random, device=random.device) >= share
    return x * kept.to(x.device, non_blocking=True) / (1 - share)


def warm_cosine(done: float, warm: float, first: float, floor: float) -> float:
    """Rises from `first` to 1 while `done` is below `warm`, then falls to `floor` at 1."""
    if done < warm:
        return first + (1 - first) * done / warm
    return floor + (1 - floor) * (1 + math.cos(math.pi * (done - warm) / (1 - warm))) / 2


def rate(config: Config, step: int, steps_per_epoch: int) -> float:
    """The share of the learning rates that applies at `step`, which counts from 0."""
    epoch = step // steps_per_epoch
    if config.schedule == "cosine":
        return (1 + math.cos(math.pi * (step / (config.epochs * steps_per_epoch)))) / 2
    if config.schedule == "quarter-cosine":  # CODA-Prompt's.
        return math.cos(99 * math.pi * epoch / (200 * max(config.epochs - 1, 1)))
    if config.schedule == "warm-cosine":  # APG's.
        return warm_cosine(step / (config.epochs * steps_per_epoch), 0.05, 0.1, 0.5)
    if config.schedule == "step":
        return 0.1 if epoch / config.epochs >= config.decay_at else 1.0
    return 1.0


class Optimiser:
    """Adam with gradients clipped at norm 1, SGD with momentum and weight decay, or AdamW.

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
        fused = (
            fused or self.parameters[0].is_cuda or None
        )  # Only fused steps skip without waiting.
        self.inner, self._clips = _OPTIMISERS[kind](given, fused=fused), kind == "adam"
        self.scaler = torch.GradScaler(self.parameters[0].device.type, enabled=precision == "fp16")
        self._rates = [lr for _, lr in groups]

    def step(self, loss: Tensor | Iterable[Tensor], rate: float = 1.0) -> Tensor:
        """Descend `loss`, or the sum of its parts, at `rate` times the learning rates.

        A part's activations are freed before the next is asked for. The sum is returned.
        """
        for group, lr in zip(self.inner.param_groups, self._rates, strict=True):
            group["lr"] = lr * rate
        self.inner.zero_grad()
        values = []
        for part in [loss] if isinstance(loss, Tensor) else loss:
            self.scaler.scale(part).backward()
            values.append(part.detach())
        if self._clips:
            self.scaler.unscale_(self.inner)
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.scaler.step(self.inner)
        self.scaler.update()
        return torch.stack(values).sum()


def train(
    task: Task,
    loss: Callable[[Batch], Tensor],
    optimiser: Optimiser,
    config: Config,
    backbone: "Backbone",
    stage: str,
    schedule: Callable[[Config, int, int], float] = rate,
) -> None:
    """Minimise `loss` over the task's augmented images, which stay on the device as uint8."""
    pixels = stack(task.images, config.image_size).to(backbone.device)
    labels = (task.labels - task.classes.start).to(backbone.device)
    random = generator(config.seed, "batches", task.index)
    patches = generator(config.seed, "patches", task.index)
    steps = math.ceil(len(pixels) / config.batch_size)
    if worth_compiling(config, backbone.device, len(pixels)):
        backbone.compiler.images = math.ceil(config.batch_size / config.accumulate)
    for epoch in range(config.epochs):
        total = torch.zeros((), device=backbone.device)
        order = torch.randperm(len(pixels), generator=random).to(backbone.device)
        for step, rows in enumerate(order.split(config.batch_size)):
            view = augment(pixels[rows], config.crop, config.flip, random)
            tokens = backbone.draw_tokens(len(rows), config.keep_patches, patches)
            parts = Batch(view, labels[rows], rows, tokens).parts(config.accumulate)
            losses = (loss(part) * (len(part.rows) / len(rows)) for part in parts)
            total += optimiser.step(losses, schedule(config, epoch * steps + step, steps))
            progress.advance(stage, step_cost(config) * len(rows))
        check_finite([total, *optimiser.parameters], f"{stage}, epoch {epoch + 1}")


def worth_compiling(config: Config, device: torch.device, images: int) -> bool:
    """Compiling takes a minute or so. Only a long training on CUDA can earn that back."""
    if config.compile != "auto":
        return config.compile == "on"
    return device.type == "cuda" and images * config.epochs * config.tasks >= _COMPILE_FROM


def check_finite(tensors: list[Tensor], stage: str) -> None:
    """Once an epoch, since reading a value makes the host wait for a GPU."""
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise HidekitError(
            f"The loss is not finite in {stage}; "
            "lower lr, head_lr or cr_weight, or set precision to fp32."
        )


def first_stage(config: Config) -> Config:
    """The settings with which an untrained backbone learns the first task."""
    epochs = config.first_epochs or config.epochs
    return replace(config, epochs=epochs, lr=config.first_lr, head_lr=config.first_lr)
