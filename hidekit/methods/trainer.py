"""The training loop: the only place where the backbone runs with gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from hidekit.core import progress
from hidekit.core.hardware import send
from hidekit.core.settings import Count, Positive, Rows, Settings, Share, Weight
from hidekit.data import pixels as views
from hidekit.data.images import resize
from hidekit.data.stream import Task
from hidekit.methods.optimiser import Log, Optimiser, Terms
from hidekit.methods.presets import Defaults, Situation, Values

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

_TUNED_STEPS = 100  # The most steps that a task had when the small scales' rates were chosen.


@dataclass
class Loop(Defaults):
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

    def set_defaults(self, case: Situation) -> None:
        self.flip = not case.characters  # A mirrored digit is no digit.
        if case.published:  # Appendix C of the HiDe-Prompt paper.
            if case.data in ("imagenet-r", "cub200"):
                self.epochs, self.decay_at = 50, 0.8
            if case.data == "five-datasets":
                self.epochs, self.flip = 40 if case.supervised else 20, True
            if case.released and case.data == "cifar100":
                self.crop_area, self.brightness = 0.08, 63 / 255
            elif case.released:
                self.crop_area = 0.05
            return

        self.epochs, self.batch_size, self.schedule, self.crop = 2, 10, "cosine", 0.75
        self.lr, self.head_lr = 0.03, 0.001
        if case.scale == "demo":  # With less, a head lags TAP on the first task.
            self.epochs, self.head_lr = 4, 0.01
        elif case.backbone in ("sup-21k", "dino-1k", "augreg-21k", "facebook/dinov2-base"):
            # A ViT-B's pass costs seven of DINOv2-S's. An image seen once needs no augmentation.
            self.epochs, self.crop, self.flip = 1, 1, False
        if case.supervised:
            self.head_lr = 0.01  # Its features are a tenth as long.
        if case.scratch:
            self.lr, self.batch_size, self.crop, self.flip = 0.001, 32, 1, False

    def set_released_baseline(self, case: Situation) -> None:
        """As thu-ml/HiDe-Prompt trains its baselines: on 8 GPUs, at a rate for each 256 images."""
        per_gpu = 16 if case.data == "five-datasets" else 24
        self.epochs = 50 if case.data == "imagenet-r" else 5
        self.batch_size = 8 * per_gpu
        self.lr = self.head_lr = (0.005 if case.data == "imagenet-r" else 0.03) * per_gpu / 256

    @classmethod
    def resolve(cls, case: Situation, given: Values) -> Values:
        """In a longer task than `lr` was tuned on, it falls so that lr × steps stays the same."""
        values = super().resolve(case, given)
        if "lr" in given or case.published or case.scratch:
            return values
        steps = values["epochs"] * math.ceil(case.images_per_task / values["batch_size"])
        if steps > _TUNED_STEPS:
            values["lr"] = float(f"{values['lr'] * _TUNED_STEPS / steps:.2g}")
        return values


@dataclass
class ChosenOptimiser:
    """The settings of a method that can train with SGD as well as with Adam."""

    optimiser: Literal["sgd", "adam"] = "adam"
    weight_decay: Weight | None = None


@dataclass
class Prompt:
    """The settings of a method that learns prompts."""

    prompt_length: Rows = 5
    prompt_scale: Positive = 1.0


@dataclass
class Prefix(Prompt):
    """The settings of a method whose prompts join the keys and values of attention."""

    prompt_blocks: Count = 5
    prefix: Literal["output", "input"] = "output"


STEP_PASSES = 2.2  # What a training step costs, in forward passes of each image.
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
    passes: float = STEP_PASSES,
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
