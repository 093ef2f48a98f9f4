"""What is kept of a class in place of its images, and sampling from it."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from threadpoolctl import ThreadpoolController
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

JITTER = 1e-4  # Added to every variance, as in the released code.
_CENTROIDS = 10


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
    """Several classes' statistics, padded to one shape so that all are sampled at once."""

    def __init__(self, classes: Sequence[ClassStatistics], device: torch.device) -> None:
        counts, self.centres, variances, self.factors = (
            pad_sequence(list(part), batch_first=True).to(device)
            for part in zip(*classes, strict=True)
        )
        self.weights = F.normalize(counts, p=1)  # [C, K]
        self.deviations = variances.sqrt()
        self.means = (self.weights[..., None] * self.centres).sum(1)  # [C, d]

    def sample(self, per_class: int, generator: torch.Generator) -> Tensor:
        """[C, per_class, d]"""
        (classes, rank, width), device = self.factors.shape, self.factors.device
        centres, deviations = self.centres, self.deviations
        if centres.shape[1] > 1:
            chosen = torch.multinomial(self.weights.cpu(), per_class, True, generator=generator)
            rows = torch.arange(classes, device=device)[:, None], chosen.to(device)
            centres, deviations = centres[rows], deviations[rows]
        noise = torch.randn(classes, per_class, width + rank, generator=generator).to(device)
        samples = torch.addcmul(centres, noise[..., :width], deviations)
        return samples.baddbmm_(noise[..., width:], self.factors)

    def within(self) -> Tensor:
        """The mean of the classes' covariances, [d, d] in float64 on the CPU."""
        weights = self.weights[..., None]
        between = (self.centres - self.means[:, None]) * weights.sqrt()
        rows = torch.cat([self.factors, between], dim=1).flatten(0, 1).cpu()
        diagonal = (weights * self.deviations**2).sum((0, 1)).cpu().double()
        total = sum((chunk.double().T @ chunk.double() for chunk in rows.split(8192)), 0)
        return (total + diagonal.diag()) / len(self.means)
