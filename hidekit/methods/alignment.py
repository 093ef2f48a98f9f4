"""Fitting a classifier to samples from class statistics."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import send
from hidekit.core.settings import Settings
from hidekit.methods.layers import Layers, Linear
from hidekit.methods.statistics import Mixtures


@torch.no_grad()
def align(
    classes: Mixtures,
    targets: Tensor,
    config: Settings,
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
    layers = [Linear(*(send(tensor, device) for tensor in layer)) for layer in layers]
    parameters = [tensor for layer in layers for tensor in layer]
    velocities = [torch.zeros_like(tensor) for tensor in parameters]
    wanted = send(F.one_hot(targets.repeat_interleave(config.align_samples)).float(), device)

    # A step is so small that autograd and torch.optim would take most of its time.
    batches = classes.batches(config.align_steps, config.align_samples, random)
    for step, batch in enumerate(batches):
        gradients = _gradients(layers, (batch - centre).div_(spread).flatten(0, 1), wanted)
        rate = config.align_lr * (1 + math.cos(math.pi * step / config.align_steps)) / 2
        for tensor, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            torch.add(gradient, velocity, alpha=0.9, out=velocity).add_(tensor, alpha=5e-4)
            tensor.sub_(velocity, alpha=rate)
        progress.advance(stage, 0)

    weight = layers[0].weight / spread
    layers[0] = Linear(weight, layers[0].bias - weight @ centre)
    fitted = Layers(Linear(*(tensor.cpu() for tensor in layer)) for layer in layers)
    if not all(tensor.isfinite().all() for layer in fitted for tensor in layer):
        raise HidekitError(f"The loss is not finite in {stage}; lower align_lr.")
    return fitted


def _gradients(layers: list[Linear], x: Tensor, wanted: Tensor) -> list[Tensor]:
    """Of the mean cross-entropy with one-hot `wanted`, in the tensors of one layer or of two."""
    first = F.linear(x, *layers[0])
    if len(layers) == 1:
        error = first.softmax(1).sub_(wanted).div_(len(x))
        return [error.T @ x, error.sum(0)]
    hidden = F.gelu(first)
    error = F.linear(hidden, *layers[1]).softmax(1).sub_(wanted).div_(len(x))
    earlier = torch.ops.aten.gelu_backward(error @ layers[1].weight, first)
    return [earlier.T @ x, earlier.sum(0), error.T @ hidden, error.sum(0)]
