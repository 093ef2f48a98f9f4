"""The training loop: the only place where the backbone runs with gradients."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from hidekit.core import progress
from hidekit.core.hardware import send
from hidekit.core.settings import Count, Positive, Settings, Share, Weight
from hidekit.data import pixels as views
from hidekit.data.images import resize
from hidekit.data.stream import Task
from hidekit.methods.optimiser import Log, Optimiser, Terms
from hidekit.methods.presets import Recipes, Values

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone


class Loop:
    """The settings of every method that trains."""

    epochs: Count = 20
    batch_size: Count = 128
    accumulate: Count = 1
    lr: Positive = 0.005
    head_lr: Positive = 0.005
    schedule: Literal["constant", "cosine", "quarter-cosine", "warm-cosine", "step"] = "constant"
    decay_at: Share = 0.9
    clip: Positive = 1.0
    crop: Share = 0.3
    crop_area: Share | None = None
    flip: bool = True
    brightness: Weight = 0.0
    keep_patches: Share = 1.0


RECIPES: Recipes = {
    "small": {"epochs": 2, "batch_size": 10, "lr": 0.03, "head_lr": 0.001, "schedule": "cosine"}
    | {"crop": 0.75},
    # A pass of a ViT-B costs seven of DINOv2-S's, and an image seen once needs no augmentation.
    "small scale=laptop|overnight backbone=sup-21k|facebook/dinov2-base": {"epochs": 1}
    | {"crop": 1, "flip": False},
    "small scale=demo": {"epochs": 4, "head_lr": 0.01},  # With less, a head lags TAP on task 1.
    "small supervised": {"head_lr": 0.01},  # Its features are a tenth as long.
    "small scratch": {"lr": 0.001, "batch_size": 32, "crop": 1, "flip": False},
    "characters": {"flip": False},  # A mirrored digit is no digit.
    # Appendix C of the HiDe-Prompt paper.
    "published data=imagenet-r|cub200": {"epochs": 50, "decay_at": 0.8},
    "published data=five-datasets": {"flip": True},
    "published data=five-datasets supervised": {"epochs": 40},
    "recipe=released": {"crop_area": 0.05},
    "recipe=released data=cifar100": {"crop_area": 0.08, "brightness": 63 / 255},
}
_RELEASED_RATES = {"imagenet-r": 0.005 * 24 / 256, "five-datasets": 0.03 * 16 / 256}
RELEASED: Values = {  # Of thu-ml/HiDe-Prompt's baselines: a rate times one GPU's batch / 256.
    "epochs": lambda s: 50 if s["data"] == "imagenet-r" else 5,
    "batch_size": lambda s: 8 * (16 if s["data"] == "five-datasets" else 24),
    **dict.fromkeys(("lr", "head_lr"), lambda s: _RELEASED_RATES.get(s["data"], 0.03 * 24 / 256)),
    **{"schedule": "constant", "accumulate": 1, "clip": 1},
}
_COMPILE_FROM = 1_000_000  # Training images in a run, counted once in each epoch.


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


Loss = Callable[[Batch], Tensor | Terms]


def rate(config: Settings, step: int, steps_per_epoch: int) -> float:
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


def warm_cosine(done: float, warm: float, first: float, floor: float) -> float:
    """Rises from `first` to 1 while `done` is below `warm`, then falls to `floor` at 1."""
    if done < warm:
        return first + (1 - first) * done / warm
    return floor + (1 - floor) * (1 + math.cos(math.pi * (done - warm) / (1 - warm))) / 2


def train(
    task: Task,
    loss: Loss,
    optimiser: Optimiser,
    config: Settings,
    backbone: "Backbone",
    log: Log,
    phase: str = "training",
    schedule: Callable[[Settings, int, int], float] = rate,
    passes: float = 2.2,
) -> None:
    """Minimise `loss` over the task's augmented images, which stay on the device as uint8.

    A step costs `passes` forward passes of each image.
    """
    device, stage = backbone.device, log.stage(phase)
    held = views.hold(task.images, config.image_size, device, whole=bool(config.crop_area))
    labels = send(task.labels - task.classes.start, device)
    random = log.generator(config.seed, "batches", task.index)
    patches = log.generator(config.seed, "patches", task.index)
    steps, done = math.ceil(len(labels) / config.batch_size), log.resume(phase, optimiser)
    if worth_compiling(config, device, len(labels)):
        backbone.compiler.images = math.ceil(config.batch_size / config.accumulate)
    for epoch in range(done, config.epochs):
        order, terms = torch.randperm(len(labels), generator=random), []
        for step, chosen in enumerate(order.split(config.batch_size)):
            rows = send(chosen, device)
            view = augment(held.pixels[rows], held.aspects[chosen], config, random)
            tokens = backbone.draw_tokens(len(rows), config.keep_patches, patches)
            parts = Batch(view, labels[rows], rows, tokens).parts(config.accumulate)
            losses = (_scaled(loss(part), len(part.rows) / len(rows)) for part in parts)
            terms.append(optimiser.step(losses, schedule(config, epoch * steps + step, steps)))
            progress.advance(stage, passes * config.keep_patches * len(rows))
        log.end_epoch(phase, epoch + 1, terms, optimiser)
        log.save(phase, epoch + 1, optimiser, last=epoch + 1 == config.epochs)


def augment(pixels: Tensor, aspects: Tensor, config: Settings, random: torch.Generator) -> Tensor:
    """Each image gets its own crop, flip and brightness."""
    pixels = resize(pixels, config.image_size)
    if config.crop_area:
        pixels = views.warp(
            pixels, views.area_crops(aspects, config.crop_area, config.flip, random)
        )
    elif config.crop < 1 or config.flip:
        pixels = views.warp(
            pixels, views.square_crops(len(pixels), config.crop, config.flip, random)
        )
    if config.brightness:
        factors = 1 + config.brightness * (2 * torch.rand(len(pixels), generator=random) - 1)
        pixels = (pixels * send(factors, pixels.device).view(-1, 1, 1, 1)).clamp(0, 255)
    return pixels


def is_plain(config: Settings) -> bool:
    """Whether training sees the very pixels that testing would."""
    changes = config.crop_area, config.flip, config.brightness
    return config.crop == config.test_crop == 1 and not any(changes)


def _scaled(loss: Any, share: float) -> Terms:
    terms = loss if isinstance(loss, dict) else {"loss": loss}
    return {name: term.reshape(()) * share for name, term in terms.items()}


def passes_in_training(config: Settings, each_step: float = 2.2) -> float:
    """For each image. Backward costs about one more pass, or two with the weights' gradients."""
    return each_step * config.keep_patches * config.epochs


def worth_compiling(config: Settings, device: torch.device, images: int) -> bool:
    """Compiling takes a minute or so. Only a long training on CUDA can earn that back."""
    if config.compile != "auto":
        return config.compile == "on"
    return device.type == "cuda" and images * config.epochs * config.tasks >= _COMPILE_FROM


def dropout(x: Tensor, share: float, random: torch.Generator | None) -> Tensor:
    """Dropout that draws from `random`, which is on the device, and is off without one."""
    if random is None:
        return x
    return x * (torch.rand(x.shape, generator=random, device=x.device) >= share) / (1 - share)
