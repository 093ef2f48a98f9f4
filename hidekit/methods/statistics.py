"""The statistics G_c and Ĝ_c of Section 4.2: what is kept of a class in place of its images."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hidekit.core.hardware import on_device, send
from hidekit.data.stream import class_tasks

JITTER = 1e-4  # Added to every variance, as in the released code.
_CENTROIDS = 10
_TOGETHER = 32  # Samples of a class in one product with its factor.


class ClassStatistics(NamedTuple):
    """A mixture: component k has mean `centres[k]` and covariance diag(variances[k]) + FᵀF."""

    counts: Tensor  # [K]
    centres: Tensor  # [K, d]
    variances: Tensor  # [K, d]
    factor: Tensor  # F: [rank, d]

    @property
    def mean(self) -> Tensor:
        return self.counts / self.counts.sum() @ self.centres


def summarise(features: Tensor, kind: str, seed: int = 0) -> ClassStatistics:
    """Model one class's `features` [n, d] by their covariance, variance or centroids."""
    groups = _clusters(features, seed) if kind == "centroids" else [features]
    counts = torch.tensor([float(len(group)) for group in groups])
    centres = torch.stack([group.mean(0) for group in groups])
    variances = torch.full_like(centres, JITTER)
    factor = features.new_zeros(0, features.shape[1])
    if kind == "covariance":
        # R of a QR decomposition has RᵀR = covariance, and no more rows than there are images.
        centred = (features - centres).double() / max(len(features) - 1, 1) ** 0.5
        factor = torch.linalg.qr(centred, mode="r").R.float().contiguous()
    else:
        variances += torch.stack([g.var(0, correction=min(len(g) - 1, 1)) for g in groups])
    return ClassStatistics(counts, centres, variances, factor)


def _clusters(features: Tensor, seed: int) -> list[Tensor]:
    from sklearn.cluster import KMeans

    count = min(_CENTROIDS, len(features.unique(dim=0)))
    with _thread_pools().limit(limits=1):  # Threads only slow a problem this small.
        fitted = KMeans(count, init="random", n_init=1, random_state=seed)
        labels = torch.from_numpy(fitted.fit_predict(features.numpy()))
    return [features[labels == label] for label in labels.unique()]


@cache
def _thread_pools() -> ThreadpoolController:
    """Finding them takes longer than clustering a class."""
    return ThreadpoolController()


class Mixtures:
    """Several classes' statistics on a device, padded so that all are sampled at once."""

    def __init__(
        self,
        classes: Sequence[ClassStatistics],
        device: torch.device,
        task_sizes: Sequence[int] = (),
    ) -> None:
        self.tasks = send(class_tasks([*task_sizes] or [len(classes)]), device)  # [C]
        counts, *rest = (
            pad_sequence(list(p), batch_first=True) for p in zip(*classes, strict=True)
        )
        self.centres, variances, self.factors = (send(tensor, device) for tensor in rest)
        self.weights = send(F.normalize(counts, p=1), device)  # [C, K]
        self.deviations = variances.sqrt()
        self.means = (self.weights[..., None] * self.centres).sum(1)  # [C, d]

    def sample(
        self, per_class: int, generator: torch.Generator = torch.default_generator
    ) -> Tensor:
        """[C, per_class, d]"""
        return next(self.batches(1, per_class, generator))

    def batches(self, count: int, per_class: int, generator: torch.Generator) -> Iterator[Tensor]:
        """As `count` calls of `sample`, but several share one reading of the factors."""
        (classes, rank, width), device = self.factors.shape, self.factors.device
        together, mixed = max(1, _TOGETHER // per_class), self.centres.shape[1] > 1
        generator = on_device(generator, device)
        for start in range(0, count, together):
            chosen, noises = [], []
            for _ in range(min(together, count - start)):
                if mixed:
                    chosen.append(self.weights.multinomial(per_class, True, generator=generator))
                size = classes, per_class, width + rank
                noises.append(torch.randn(size, device=device, generator=generator))
            centres, deviations = self.centres, self.deviations
            if mixed:
                rows = torch.arange(classes, device=device)[:, None], torch.cat(chosen, dim=1)
                centres, deviations = centres[rows], deviations[rows]
            noise = torch.cat(noises, dim=1)
            samples = torch.addcmul(centres, noise[..., :width], deviations)
            yield from samples.baddbmm_(noise[..., width:], self.factors).split(per_class, dim=1)

    def within(self) -> Tensor:
        """The mean of the classes' covariances, [d, d] in float64 on the CPU."""
        weights = self.weights[..., None]
        between = (self.centres - self.means[:, None]) * weights.sqrt()
        diagonal = (weights * self.deviations**2).sum((0, 1)).cpu().double()
        total = diagonal.diag()
        for rows in (self.factors, between):
            for chunk in rows.flatten(0, 1).split(8192):
                wide = chunk.cpu().double()
                total.addmm_(wide.T, wide)
        return total / len(self.means)
