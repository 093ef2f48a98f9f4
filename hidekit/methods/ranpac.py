"""RanPAC (McDonnell et al., 2023, arXiv:2307.02251): ridge regression on ReLU(fW), W random.

With first-session adaptation, an adapter beside each block's MLP trains on the first task alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from hidekit.backbone.bank import fingerprint
from hidekit.core import progress
from hidekit.core.hardware import generator, send
from hidekit.core.settings import Readout
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config, Method
from hidekit.methods.frozen import Frozen
from hidekit.methods.heads import cosines, uniform
from hidekit.methods.optimiser import Terms
from hidekit.methods.presets import Defaults, Situation
from hidekit.methods.trainer import STEP_PASSES, Batch, ChosenOptimiser, Loop, dropout

_BOTTLENECK, _SCALE, _DROPOUT = 64, 0.1, 0.1
ADAPTERS = ("down", "down_bias", "up", "up_bias")  # Each has a row for every block.


class RandomProjection(Frozen):
    """The Gram matrix is kept as a factor R with RᵀR = HᵀH.

    R has no more rows than there are images or dimensions, and no matrix here is larger than that.
    """

    name, title, colour = "ranpac-frozen", "RanPAC, frozen", "#332288"
    shapes_model = ("projection",)

    @dataclass
    class Settings(Defaults):
        projection: Readout[Annotated[int, Field(gt=0, le=50_000)]] = 10_000

    def learn(self, task: Task) -> None:
        features, size, seed = self.features(task.images), self.config.projection, self.config.seed
        if task.index == 0:
            random = generator(seed, "projection")
            self.kept["projection"] = torch.randn(features.shape[1], size, generator=random)
        device = self.bank.device if self.bank.device.type == "cuda" else "cpu"  # MPS has no fp64.
        onehot = F.one_hot(task.labels - task.classes.start).double()
        order = torch.randperm(len(onehot), generator=generator(seed, "ridge", task.index))
        held, fit = (
            self._rotated(features[rows].to(device), onehot[rows].to(device))
            for rows in order.tensor_split([len(order) // 5])
        )
        ridge = choose_ridge(fit, held, size)
        self.append("ridges", torch.tensor([ridge], dtype=torch.float64))
        rows = torch.cat([held, fit])
        del held, fit
        targets = self.append("targets", (rows[:, size:].T @ rows[:, :size]).cpu())  # Cᵀ
        # Rotating a task's rows keeps HᵀH and leaves no single image's features behind.
        factor = self.append("factor", triangle(rows[:, :size]).cpu()).to(device)
        factor = triangle(factor) if len(factor) > size else factor
        self.kept["factor"] = factor.cpu()
        self.kept["weight"] = solve_ridge(factor, targets.T.to(device), ridge).T.cpu()
        progress.advance(f"ridge regression of task {task.index + 1}", 0)

    def score(self, features: Tensor) -> Tensor:
        scores = [self._project(rows) @ self.kept["weight"].T for rows in features.split(1024)]
        return torch.cat(scores).float()

    def _project(self, features: Tensor) -> Tensor:
        return (features.double() @ self.kept["projection"].to(features.device).double()).relu()

    def _rotated(self, features: Tensor, onehot: Tensor) -> Tensor:
        """[H Y], rotated into as few rows as it has columns. Every squared error stays the same."""
        size = self.config.projection
        rows = onehot.new_zeros(0, size + onehot.shape[1])
        for some, labels in zip(features.split(size), onehot.split(size), strict=True):
            rows = torch.cat([rows, torch.cat([self._project(some), labels], dim=1)])
            rows = triangle(rows) if len(rows) > rows.shape[1] else rows
        return rows


def triangle(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows, mode="r").R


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


def choose_ridge(fit: Tensor, held: Tensor, size: int) -> float:
    """The decade from 1e-8 to 1e8 with the least squared error on a held-out fifth of one task."""
    if not len(held):
        return 1.0
    hidden = fit[:size, :size]  # Any further rows of a triangle are zero here.
    values, vectors = torch.linalg.eigh(hidden @ hidden.T)
    left, right = held[:, :size] @ hidden.T @ vectors, vectors.T @ fit[:size, size:]
    errors = {
        ridge: float(
            (left @ (right / (values.clamp(min=0) + ridge)[:, None]) - held[:, size:]).norm()
        )
        for ridge in (10.0**power for power in range(-8, 9))
    }
    return min(errors, key=errors.__getitem__)


def adapt(
    adapters: State, random: torch.Generator | None, block: int, site: str, x: Tensor, y: Tensor
) -> Tensor:
    """Add 0.1 · Up(dropout(ReLU(Down x))) to the MLP's output. Dropout needs `random`."""
    if site != "mlp":
        return y
    hidden = F.linear(x, adapters["down"][block], adapters["down_bias"][block]).relu()
    hidden = dropout(hidden, _DROPOUT, random)
    return y.float() + _SCALE * F.linear(hidden, adapters["up"][block], adapters["up_bias"][block])


def train_adapters(method: Method, task: Task, *purpose: object) -> State:
    """New adapters, trained under a cosine head with a learned scale, which is then thrown away."""
    config, backbone, purpose = method.config, method.backbone, (method.config.seed, *purpose)
    depth, width, random = backbone.depth, backbone.width, generator(*purpose)
    start = {
        "down": uniform(depth, _BOTTLENECK, width, random=random) / width**0.5,
        "down_bias": torch.zeros(depth, _BOTTLENECK),
        "up": torch.zeros(depth, width, _BOTTLENECK),
        "up_bias": torch.zeros(depth, width),
        "head": uniform(len(task.classes), width, random=random) / width**0.5,
        "scale": torch.ones(()),
    }
    trained = {name: tensor.to(backbone.device).requires_grad_() for name, tensor in start.items()}
    adapter = partial(
        adapt, trained, method.training_log.generator(*purpose, device=backbone.device)
    )

    def loss(batch: Batch) -> Terms:
        features = backbone(batch.pixels, edit=adapter, tokens=batch.tokens)
        logits = trained["scale"] * cosines(features, trained["head"])
        return {"cross-entropy": F.cross_entropy(logits, batch.labels)}

    adapters, head = [trained[name] for name in ADAPTERS], [trained["head"], trained["scale"]]
    groups = [(adapters, config.lr), (head, config.head_lr)]
    method.minimise(task, loss, method.optimiser(groups), phase="adapters")
    return {name: trained[name].detach().cpu() for name in ADAPTERS}


def adapted(method: Method, images: Sequence[Image], adapters: State) -> Tensor:
    bank = method.bank
    adapter = partial(adapt, {k: send(v, bank.device) for k, v in adapters.items()}, None)
    return bank.fixed(images, fingerprint(adapters), lambda x: bank.backbone(x, edit=adapter))


class RanPAC(RandomProjection):
    name, title, colour = "ranpac", "RanPAC", "#882255"

    @dataclass
    class Settings(RandomProjection.Settings, ChosenOptimiser, Loop):
        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.published:
                self.optimiser, self.schedule = "sgd", "cosine"
                self.batch_size, self.epochs = 48, 20
                self.lr = self.head_lr = 0.01
            else:
                self.lr, self.head_lr = 0.001, 0.01
            if case.tuned and case.backbone == "dinov2-small":
                self.head_lr = 0.03
            if case.tuned and case.backbone in ("sup-21k", "augreg-21k"):
                self.lr = 0.003

    def learn(self, task: Task) -> None:
        if task.index == 0:
            self.kept |= train_adapters(self, task, "adapters")
        super().learn(task)

    def features(self, images: Sequence[Image]) -> Tensor:
        return adapted(self, images, {name: self.kept[name] for name in ADAPTERS})

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        return 1 + STEP_PASSES * config.epochs / config.tasks, 1
