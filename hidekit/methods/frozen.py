"""Baselines on frozen features, with no prompt and no gradient."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.settings import Readout, Share
from hidekit.data.stream import Task
from hidekit.methods.base import Config, Method
from hidekit.methods.heads import Pooled, WithHead, discriminant, pool
from hidekit.methods.layers import Layers, Linear
from hidekit.methods.presets import Defaults


class Frozen(Method):
    Settings = Defaults

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        return 1, 1


class NearestMean(Frozen):
    """The class mean with the highest cosine similarity (SimpleCIL)."""

    name, title, colour = "ncm", "Nearest mean", "#AA4499"

    def learn(self, task: Task) -> None:
        groups = task.by_class(self.features(task.images))
        self.append("means", torch.stack([rows.mean(0) for rows in groups]))

    def score(self, features: Tensor) -> Tensor:
        means = F.normalize(self.kept["means"], dim=1)
        return Layers([Linear(means, torch.zeros(len(means)))])(F.normalize(features, dim=1))


class Discriminant(Frozen, WithHead):
    """Linear discriminant with one covariance, pooled over the images seen so far."""

    name, title, colour = "lda", "Discriminant", "#999933"

    @dataclass
    class Settings(Defaults):
        shrinkage: Readout[Share] = 0.1

    def learn(self, task: Task) -> None:
        old = Pooled(self.kept["means"], self.kept["scatter"]) if task.index else None
        means, scatter = pooled = pool(old, task, self.features(task.images))
        images = self.append("images", torch.tensor([len(task.images)])).sum()
        head = discriminant(means, scatter / images, self.config.shrinkage)
        self.kept |= pooled._asdict() | head._asdict()
