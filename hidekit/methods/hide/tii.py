"""Task-identity inference (TII, Eq. 11), and the learned keys that it replaces."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core.hardware import generator
from hidekit.data.stream import class_tasks
from hidekit.methods.alignment import align
from hidekit.methods.base import Config
from hidekit.methods.heads import uniform
from hidekit.methods.layers import Layers
from hidekit.methods.statistics import Mixtures

_KEY_STEPS = 100


def tii(uninstructed: Mixtures, config: Config, task_sizes: list[int]) -> Layers:
    """ω, from every seen class's features without a prompt.

    The paper's has an output for each task, and the released code's is an MLP over classes.
    """
    tasks, count = class_tasks(task_sizes), len(task_sizes)
    targets = tasks if config.tii_head == "tasks" else torch.arange(len(tasks))
    hidden = 2 * uninstructed.means.shape[1] if config.tii_head == "mlp" else 0
    random = generator(config.seed, "tii", count)
    return align(uninstructed, targets, config, random, f"TII of task {count}", hidden)


@torch.enable_grad()
def learn_key(queries: Tensor, random: torch.Generator) -> Tensor:
    """A task's unit key: from U(-1, 1), Adam raises its mean cosine with the task's `queries`."""
    key = uniform(queries.shape[1], random=random).requires_grad_()
    direction = F.normalize(queries, dim=1).mean(0)
    optimiser = torch.optim.Adam([key], lr=0.1)
    for _ in range(_KEY_STEPS):
        optimiser.zero_grad()
        (-F.normalize(key, dim=0) @ direction).backward()
        optimiser.step()
    return F.normalize(key.detach(), dim=0)
