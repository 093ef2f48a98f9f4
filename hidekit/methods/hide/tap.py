"""Task-adaptive prediction (TAP, Eq. 12): a head over all classes, trained on their statistics."""

import torch

from hidekit.core.hardware import generator
from hidekit.methods.alignment import align
from hidekit.methods.base import Config
from hidekit.methods.layers import Layers
from hidekit.methods.statistics import Mixtures


def tap(instructed: Mixtures, config: Config, tasks: int) -> Layers:
    """ψ, from every seen class's features under its own task's prompt."""
    random, classes = generator(config.seed, "tap", tasks), torch.arange(len(instructed.means))
    return align(instructed, classes, config, random, f"TAP of task {tasks}")
