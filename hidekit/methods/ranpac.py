"""RanPAC (McDonnell et al., 2023, arXiv:2307.02251) with first-session adaptation.

An adapter beside each block's MLP trains on the first task alone. After that the features are
fixed, and `RandomProjection` does the rest.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.bank import fingerprint
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.hardware import generator, on_device
from hidekit.methods.base import State
from hidekit.methods.frozen import RandomProjection
from hidekit.methods.pool import cosines, uniform
from hidekit.methods.trainer import Batch, Optimiser, dropout, step_cost, train

_BOTTLENECK, _SCALE, _DROPOUT = 64, 0.1, 0.1
_ADAPTERS = ("down", "down_bias", "up", "up_bias")  # Each has a row for every block.


def adapt(
    adapters: State, random: torch.Generator | None, block: int, site: str, x: Tensor, y: Tensor
) -> Tensor:
    """Add 0.1 · Up(dropout(ReLU(Down x))) to the MLP's output. Dropout needs `random`."""
    if site != "mlp":
        return y
    hidden = F.linear(x, adapters["down"][block], adapters["down_bias"][block]).relu()
    hidden = dropout(hidden, _DROPOUT, random)
    return y.float() + _SCALE * F.linear(hidden, adapters["up"][block], adapters["up_bias"][block])


class RanPAC(RandomProjection):
    def learn(self, task: Task) -> None:
        if task.index == 0:
            self.kept |= self._first_session(task)
        super().learn(task)

    def features(self, images: Sequence[Image]) -> Tensor:
        bank, adapters = self.bank, {name: self.kept[name] for name in _ADAPTERS}
        adapter = partial(adapt, {k: v.to(bank.device) for k, v in adapters.items()}, None)
        return bank.fixed(images, fingerprint(adapters), lambda x: bank.backbone(x, edit=adapter))

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        training = 0 if task.index else step_cost(self.config) * self.config.epochs
        return len(task.images) * (1 + training) + len(test_images)

    def _first_session(self, task: Task) -> State:
        config, bank, backbone = self.config, self.bank, self.bank.backbone
        depth, width, random = backbone.depth, backbone.width, generator(config.seed, "adapters")
        start = {
            "down": uniform(depth, _BOTTLENECK, width, random=random) / width**0.5,
            "down_bias": torch.zeros(depth, _BOTTLENECK),
            "up": torch.zeros(depth, width, _BOTTLENECK),
            "up_bias": torch.zeros(depth, width),
            # A cosine head with a learned scale, which is thrown away afterwards.
            "head": uniform(len(task.classes), width, random=random) / width**0.5,
            "scale": torch.ones(()),
        }
        own = {name: tensor.to(bank.device).requires_grad_() for name, tensor in start.items()}
        adapter = partial(adapt, own, on_device(random, bank.device))

        def loss(batch: Batch) -> Tensor:
            features = backbone(batch.pixels, edit=adapter, tokens=batch.tokens)
            return F.cross_entropy(own["scale"] * cosines(features, own["head"]), batch.labels)

        adapters, head = [own[name] for name in _ADAPTERS], [own["head"], own["scale"]]
        groups = [(adapters, config.lr), (head, config.head_lr)]
        optimiser = Optimiser(groups, bank.precision, config.optimiser)
        train(task, loss, optimiser, config, backbone, "adapters")
        return {name: own[name].detach().cpu() for name in _ADAPTERS}
