"""EASE, the expandable subspace ensemble (Zhou et al., 2024, arXiv:2403.12030).

Each task trains adapters of its own, whose features are its subspace. A class has a prototype in
every subspace, and an image passes through all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods.base import Method
from hidekit.methods.heads import cosines
from hidekit.methods.presets import Situation
from hidekit.methods.ranpac import ADAPTERS, adapted, train_adapters
from hidekit.methods.trainer import ChosenOptimiser, Loop

_ALPHA = 0.1  # The weight of all other subspaces together, beside that of a class's own.


def complete(prototypes: Tensor, tasks: Tensor) -> Tensor:
    """Fill in `prototypes` [classes, subspaces, width], whose classes belong to `tasks`.

    A class's images are gone when a later subspace arrives. Its prototype there is a mixture of
    the classes that were measured in both, weighted by their likeness to it in its own subspace.
    """
    whole = prototypes.clone()
    for home, later in torch.combinations(torch.arange(prototypes.shape[1])).tolist():
        old, new = tasks == home, tasks >= later
        likeness = cosines(prototypes[old, home], prototypes[new, home]).softmax(1)
        whole[old, later] = likeness @ prototypes[new, later]
    return whole


class EASE(Method):
    name, title, colour = "ease", "EASE", "#B15928"

    @dataclass
    class Settings(ChosenOptimiser, Loop):
        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.published:
                self.optimiser, self.schedule = "sgd", "cosine"
                self.batch_size, self.epochs = 48, 20
                self.lr = self.head_lr = 0.025
            else:
                self.lr, self.head_lr = 0.001, 0.01
            if case.tuned and case.backbone == "dinov2-small":
                self.lr = 0.0003
            if case.tuned and case.backbone == "sup-21k" and case.image_size >= 224:
                self.lr = 0.0002

    def learn(self, task: Task) -> None:
        for name, tensor in train_adapters(self, task, "adapters", task.index).items():
            self.kept[f"{name}.{task.index}"] = tensor
        means = torch.stack([rows.mean(0) for rows in task.by_class(self.features(task.images))])
        new = means.unflatten(1, (task.index + 1, -1))
        old = F.pad(self.kept["prototypes"], (0, 0, 0, 1)) if task.index else new[:0]
        self.kept["prototypes"] = complete(torch.cat([old, new]), class_tasks(self.task_sizes))

    def features(self, images: Sequence[Image]) -> Tensor:
        """Every subspace's, side by side: [N, tasks · width]."""
        tasks = range(len(self.task_sizes))
        each = ({name: self.kept[f"{name}.{task}"] for name in ADAPTERS} for task in tasks)
        return torch.cat([adapted(self, images, adapters) for adapters in each], dim=1)

    def score(self, features: Tensor) -> Tensor:
        """Subspace reweighting: a sum of cosines, in which a class's own subspace counts most."""
        prototypes = F.normalize(self.kept["prototypes"].double(), dim=2)
        at_home = F.one_hot(class_tasks(self.task_sizes))
        weights = at_home + (1 - at_home) * _ALPHA / max(len(self.task_sizes) - 1, 1)
        features = F.normalize(features.double().unflatten(1, prototypes.shape[1:]), dim=2)
        return features.flatten(1) @ (weights[..., None] * prototypes).flatten(1).T
