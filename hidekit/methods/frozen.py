"""Baselines on frozen features, with no prompt and no gradient."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit import progress
from hidekit.data.stream import Task
from hidekit.hardware import generator
from hidekit.methods.base import Kept
from hidekit.readout.heads import Linear, classify, discriminant


class Frozen(Kept):
    """Fits a classifier to features that no longer change."""

    @abstractmethod
    def fit(self, task: Task, features: Tensor) -> None: ...

    def learn(self, task: Task) -> None:
        self.append("task_sizes", torch.tensor([len(task.classes)]))
        self.fit(task, self.features(task.images))


class NearestMean(Frozen):
    """The class mean with the highest cosine similarity (SimpleCIL)."""

    def fit(self, task: Task, features: Tensor) -> None:
        self.append("means", torch.stack([rows.mean(0) for rows in task.by_class(features)]))

    def score(self, features: Tensor) -> Tensor:
        means = F.normalize(self.kept["means"], dim=1)
        return classify([Linear(means, torch.zeros(len(means)))], F.normalize(features, dim=1))


class Discriminant(Frozen):
    """Linear discriminant with one covariance, pooled over the images seen so far."""

    def fit(self, task: Task, features: Tensor) -> None:
        groups = task.by_class(features.double())
        means = self.append("means", torch.stack([rows.mean(0) for rows in groups]))
        centred = torch.cat([rows - rows.mean(0) for rows in groups])
        self.kept["scatter"] = self.kept.get("scatter", 0) + centred.T @ centred
        images = self.append("images", torch.tensor([len(features)])).sum()
        covariance = self.kept["scatter"] / images
        self.kept |= discriminant(means, covariance, self.config.shrinkage)._asdict()


class RandomProjection(Frozen):
    """RanPAC (McDonnell et al., 2023) without adaptation: ridge regression on ReLU(fW).

    The Gram matrix is kept as a factor R with RᵀR = HᵀH. R has no more rows than there are
    images, so a small stream never forms a 10,000 by 10,000 matrix.
    """

    def fit(self, task: Task, features: Tensor) -> None:
        if task.index == 0:
            random = generator(self.config.seed, "projection")
            shape = features.shape[1], self.config.projection
            self.kept["projection"] = torch.randn(shape, generator=random)
        hidden = self._project(features)
        onehot = F.one_hot(task.labels - task.classes.start).double()
        ridge = choose_ridge(hidden, onehot, generator(self.config.seed, "ridge", task.index))
        self.append("ridges", torch.tensor([ridge], dtype=torch.float64))
        targets = self.append("targets", onehot.T @ hidden)  # Cᵀ: [classes, projection]
        # Rotating a task's rows keeps HᵀH and leaves no single image's features behind.
        factor = self.append("factor", torch.linalg.qr(hidden, mode="r").R)
        if len(factor) > factor.shape[1]:
            factor = self.kept["factor"] = torch.linalg.qr(factor, mode="r").R
        self.kept["weight"] = solve_ridge(factor, targets.T, ridge).T
        progress.advance(f"ridge regression of task {task.index + 1}", 0)

    def score(self, features: Tensor) -> Tensor:
        scores = [self._project(rows) @ self.kept["weight"].T for rows in features.split(1024)]
        return torch.cat(scores).float()

    def _project(self, features: Tensor) -> Tensor:
        return (features.double() @ self.kept["projection"].double()).relu()


def solve_ridge(factor: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """(RᵀR + λI)⁻¹C for C in the row space of R, through the smaller matrix RRᵀ."""
    gram = factor @ factor.T
    # Repeated images make RRᵀ singular; this floor is of the size of its rounding error.
    floor = float(gram.trace()) * 1e-14 + 1e-12
    solved = factor @ targets
    for added in (floor, max(ridge, floor)):  # C = Rᵀa, then (RᵀR + λI)⁻¹Rᵀa = Rᵀ(RRᵀ + λI)⁻¹a.
        shifted = gram.clone()
        shifted.diagonal().add_(added)
        solved = torch.cholesky_solve(solved, torch.linalg.cholesky(shifted))
    return factor.T @ solved


def choose_ridge(hidden: Tensor, onehot: Tensor, random: torch.Generator) -> float:
    """The decade from 1e-8 to 1e8 with the least squared error on a held-out fifth of one task."""
    order = torch.randperm(len(hidden), generator=random)
    held, fit = order[: len(order) // 5], order[len(order) // 5 :]
    if not len(held):
        return 1.0
    values, vectors = torch.linalg.eigh(hidden[fit] @ hidden[fit].T)
    left, right = hidden[held] @ hidden[fit].T @ vectors, vectors.T @ onehot[fit]
    errors = {
        ridge: float((left / (values.clamp(min=0) + ridge) @ right - onehot[held]).square().mean())
        for ridge in (10.0**power for power in range(-8, 9))
    }
    return min(errors, key=errors.__getitem__)
