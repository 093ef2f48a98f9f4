"""Linear classifiers on features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.data.stream import Task
from hidekit.methods.base import Method
from hidekit.methods.layers import Layers, Linear


class WithHead(Method):
    """A method whose logits come from the `weight` and `bias` that it keeps."""

    def score(self, features: Tensor) -> Tensor:
        return Layers([Linear(self.kept["weight"], self.kept["bias"])])(features)

    def keep_head(self, head: Linear) -> None:
        for name, rows in head._asdict().items():
            self.append(name, rows.detach().cpu())


def new_head(method: Method, task: Task) -> Linear:
    """Only this task's rows exist, which is what masking the other logits amounts to."""
    shapes = (len(task.classes), method.backbone.width), (len(task.classes),)
    return Linear(*(torch.zeros(s, device=method.backbone.device).requires_grad_() for s in shapes))


class Pooled(NamedTuple):
    """Class means, and the scatter of all images about them, in float64."""

    means: Tensor  # [classes, width]
    scatter: Tensor  # [width, width]


def pool(old: Pooled | None, task: Task, features: Tensor) -> Pooled:
    groups = task.by_class(features.double())
    centred = torch.cat([rows - rows.mean(0) for rows in groups])
    new = Pooled(torch.stack([rows.mean(0) for rows in groups]), centred.T @ centred)
    return Pooled(torch.cat([old.means, new.means]), old.scatter + new.scatter) if old else new


def shrunk(covariance: Tensor, shrinkage: float) -> Tensor:
    """Towards a sphere."""
    width = len(covariance)
    if covariance.trace() < 1e-12:  # Lone or identical images have no spread to estimate.
        covariance = torch.eye(width, dtype=torch.float64)
    sphere = torch.eye(width, dtype=torch.float64) * covariance.trace() / width
    return (1 - shrinkage) * covariance + shrinkage * sphere


def discriminant(means: Tensor, covariance: Tensor, shrinkage: float) -> Linear:
    """Linear discriminant with equal priors and one shrunk covariance."""
    # What all the classes share would only add a large constant to every logit.
    means = means.cpu().double()
    centre = means.mean(0)
    weight = torch.linalg.solve(shrunk(covariance, shrinkage), (means - centre).T).T
    bias = -0.5 * (weight * (means + centre)).sum(1)
    return Linear(weight.float().contiguous(), bias.float())


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """[images, keys]"""
    return F.normalize(queries, dim=1) @ F.normalize(keys, dim=1).T


def uniform(*shape: int, random: torch.Generator) -> Tensor:
    """U(-1, 1)"""
    return 2 * torch.rand(shape, generator=random) - 1
