"""Task-adaptive prediction (TAP, Eq. 12): a head over all classes, trained on their statistics."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import generator, send
from hidekit.methods.base import Config
from hidekit.methods.heads import Layers, Linear
from hidekit.methods.hide.statistics import Mixtures


def tap(instructed: Mixtures, config: Config, tasks: int) -> Layers:
    """ψ, from every seen class's features under its own task's prompt."""
    random, classes = generator(config.seed, "tap", tasks), torch.arange(len(instructed.means))
    return align(instructed, classes, config, random, f"TAP of task {tasks}")


@torch.enable_grad()
def align(
    classes: Mixtures,
    targets: Tensor,
    config: Config,
    random: torch.Generator,
    stage: str,
    hidden: int = 0,
) -> Layers:
    """Cross-entropy on equally many fresh samples of every class, whose label is `targets[c]`.

    SGD runs on centred features of unit spread, so one learning rate suits every backbone; the
    result applies to raw features.
    """
    device, width = classes.means.device, classes.means.shape[1]
    centre = classes.means.mean(0)
    spread = (classes.sample(config.align_samples, random) - centre).square().mean().sqrt()
    outputs = int(targets.max()) + 1
    layers = [Linear(torch.zeros(outputs, hidden or width), torch.zeros(outputs))]
    if hidden:
        weight = torch.randn(hidden, width, generator=random) / width**0.5
        layers.insert(0, Linear(weight, torch.zeros(hidden)))
    layers = [Linear(*(send(t, device).requires_grad_() for t in layer)) for layer in layers]
    parameters = [tensor for layer in layers for tensor in layer]
    optimiser = torch.optim.SGD(parameters, momentum=0.9, weight_decay=5e-4)
    labels = send(targets.repeat_interleave(config.align_samples), device)

    batches = classes.batches(config.align_steps, config.align_samples, random)
    for step, batch in enumerate(batches):
        logits = F.linear((batch - centre).div_(spread).flatten(0, 1), *layers[0])
        if hidden:
            logits = F.linear(F.gelu(logits), *layers[1])
        rate = config.align_lr * (1 + math.cos(math.pi * step / config.align_steps)) / 2
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        F.cross_entropy(logits, labels).backward()
        optimiser.step()
        progress.advance(stage, 0)

    weight = layers[0].weight / spread
    layers[0] = Linear(weight, layers[0].bias - weight @ centre)
    fitted = Layers(Linear(*(tensor.detach().cpu() for tensor in layer)) for layer in layers)
    if not all(tensor.isfinite().all() for layer in fitted for tensor in layer):
        raise HidekitError(f"The loss is not finite in {stage}; lower align_lr.")
    return fitted
