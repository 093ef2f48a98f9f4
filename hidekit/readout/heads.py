"""Classifiers on features, and the ways to fit them without images."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit import progress
from hidekit.config import Config
from hidekit.errors import HidekitError
from hidekit.readout.statistics import Mixtures

_KEY_STEPS = 100


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor  # [outputs]


Classifier = list[Linear]
"""One linear layer, or several with GELU between them."""


def classify(layers: Classifier, features: Tensor) -> Tensor:
    """Logits. They are summed in float64, where the batch's shape leaves no visible trace."""
    return _forward([Linear(w.double(), b.double()) for w, b in layers], features.double()).float()


def _forward(layers: Classifier, x: Tensor) -> Tensor:
    for layer in layers[:-1]:
        x = F.gelu(F.linear(x, *layer))
    return F.linear(x, *layers[-1])


def discriminant(means: Tensor, covariance: Tensor, shrinkage: float) -> Linear:
    """Linear discriminant with equal priors, its shared covariance shrunk towards a sphere."""
    width = len(covariance)
    if covariance.trace() < 1e-12:  # Lone or identical images have no spread to estimate.
        covariance = torch.eye(width, dtype=torch.float64)
    sphere = torch.eye(width, dtype=torch.float64) * covariance.trace() / width
    shrunk = (1 - shrinkage) * covariance + shrinkage * sphere
    # What all the classes share would only add a large constant to every logit.
    means = means.cpu().double()
    centre = means.mean(0)
    weight = torch.linalg.solve(shrunk, (means - centre).T).T
    bias = -0.5 * (weight * (means + centre)).sum(1)
    return Linear(weight.float().contiguous(), bias.float())


@torch.enable_grad()
def learn_key(queries: Tensor, generator: torch.Generator) -> Tensor:
    """A task's unit key: from U(-1, 1), Adam raises its mean cosine with the task's `queries`."""
    key = (2 * torch.rand(queries.shape[1], generator=generator) - 1).requires_grad_()
    direction = F.normalize(queries, dim=1).mean(0)
    optimiser = torch.optim.Adam([key], lr=0.1)
    for _ in range(_KEY_STEPS):
        optimiser.zero_grad()
        (-F.normalize(key, dim=0) @ direction).backward()
        optimiser.step()
    return F.normalize(key.detach(), dim=0)


@torch.enable_grad()
def align(
    classes: Mixtures,
    targets: Tensor,
    config: Config,
    generator: torch.Generator,
    stage: str,
    hidden: int = 0,
) -> Classifier:
    """Eqs. (11) and (12): cross-entropy on equally many fresh samples of every class.

    Class c's samples have the label `targets[c]`. SGD runs on centred features of unit spread, so
    one learning rate suits every backbone; the result applies to raw features.
    """
    device, width = classes.means.device, classes.means.shape[1]
    centre = classes.means.mean(0)
    spread = (classes.sample(config.align_samples, generator) - centre).square().mean().sqrt()
    outputs = int(targets.max()) + 1
    layers = [Linear(torch.zeros(outputs, hidden or width), torch.zeros(outputs))]
    if hidden:
        weight = torch.randn(hidden, width, generator=generator) / width**0.5
        layers.insert(0, Linear(weight, torch.zeros(hidden)))
    layers = [Linear(*(t.to(device) for t in layer)) for layer in layers]
    parameters = [tensor for layer in layers for tensor in layer]
    velocities = [torch.zeros_like(tensor) for tensor in parameters]
    wanted = F.one_hot(targets.repeat_interleave(config.align_samples)).float().to(device)

    # A step is so small that autograd and torch.optim would take most of its time.
    batches = classes.batches(config.align_steps, config.align_samples, generator)
    for step, batch in enumerate(batches):
        gradients = _gradients(layers, (batch - centre).div_(spread).flatten(0, 1), wanted)
        rate = config.align_lr * (1 + math.cos(math.pi * step / config.align_steps)) / 2
        for tensor, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            torch.add(gradient, velocity, alpha=0.9, out=velocity).add_(tensor, alpha=5e-4)
            tensor.sub_(velocity, alpha=rate)
        progress.advance(stage, 0)

    if not all(tensor.isfinite().all() for tensor in parameters):
        raise HidekitError(f"The loss is not finite in {stage}; lower align_lr.")
    weight = layers[0].weight / spread
    layers[0] = Linear(weight, layers[0].bias - weight @ centre)
    return [Linear(*(tensor.cpu() for tensor in layer)) for layer in layers]


def _gradients(layers: Classifier, x: Tensor, wanted: Tensor) -> list[Tensor]:
    """Of the mean cross-entropy with one-hot `wanted`, in the tensors of one layer or of two."""
    first = F.linear(x, *layers[0])
    if len(layers) == 1:
        error = first.softmax(1).sub_(wanted).div_(len(x))
        return [error.T @ x, error.sum(0)]
    hidden = F.gelu(first)
    error = F.linear(hidden, *layers[1]).softmax(1).sub_(wanted).div_(len(x))
    earlier = torch.ops.aten.gelu_backward(error @ layers[1].weight, first)
    return [earlier.T @ x, earlier.sum(0), error.T @ hidden, error.sum(0)]
