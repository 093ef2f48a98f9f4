"""What voting and the axis mix-up of published code add to accuracy. They exist only here."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hidekit import progress
from hidekit.bank import Bank
from hidekit.data.images import Image, stack
from hidekit.errors import HidekitError
from hidekit.methods.sprompt import SPrompt, route
from hidekit.probes.access import view
from hidekit.probes.audit import ORDERS, batches, in_batches
from hidekit.runs.run import Run


def mix_up(prefix: Tensor) -> Tensor:
    """[B, blocks, 2, length, width], as if reshaped from (2, B) to (B, 2) in place of transposed.

    Four images receive (K0, K1), (K2, K3), (V0, V1) and (V2, V3) as their keys and values.
    """
    count, blocks, _, *rows = prefix.shape
    return prefix.permute(1, 2, 0, 3, 4).reshape(blocks, count, 2, *rows).transpose(0, 1)


def vote(tasks: Tensor) -> Tensor:
    """Every image receives the batch's most frequent choice."""
    return tasks.bincount().argmax().expand_as(tasks)


class _MixedUp(Bank):
    """Every prompted pass is mixed up, and none reaches the stored bank."""

    def __init__(self, honest: Bank, batch_size: int) -> None:
        super().__init__(honest.config)
        self._honest, self.batch_size, self._padded = honest, batch_size, False
        self.backbone.register_forward_pre_hook(
            lambda _, given: (given[0], mix_up(given[1].expand(len(given[0]), -1, -1, -1, -1)))
        )

    def uninstructed(self, images: Sequence[Image]) -> Tensor:
        return self._honest.uninstructed(images)


def leakage(run: Run, batch_size: int = 24) -> pd.DataFrame:
    """FAA with and without the `mix_up` and `voting`, for each `order` of the test images.

    It trains the run again with the mix-up, and stores nothing. As in the released code, that
    model also mixes up its class statistics and its test batches, whose size there is 24.
    """
    if batch_size < 2:
        raise HidekitError(f"An image needs neighbours: batch_size={batch_size} must be above 1.")
    honest, test = view(run)
    if (run.config.module, run.config.scenario) != ("prefix", "class"):
        raise HidekitError(
            "These faults are those of class-incremental code with prefixes; "
            "audit any other run with batch_dependence."
        )
    mixed = type(honest)(run.config, _MixedUp(honest.bank, batch_size))
    tasks = [run._stream.task(index) for index in range(run.config.tasks)]
    task_of, rows = test.tasks.numpy(), []
    with progress.job(sum(mixed.work(task, []) for task in tasks) + 10 * len(test)):
        for task in tasks:
            mixed.learn(task)
        routed = route(honest.readout, honest.bank, test.images, test.tasks)
        mixed_routed = route(mixed.readout, honest.bank, test.images, test.tasks)
        for (model, chosen), (voting, order) in product(
            [(honest, routed), (mixed, mixed_routed)],
            [(False, "alone"), *product([False, True], ORDERS)],
        ):
            size = 1 if order == "alone" else batch_size
            plan = batches(len(test), size, order, task_of, run.config.seed)
            right = _labels(model, test.images, chosen, plan, voting) == test.labels.numpy()
            faa = 100 * pd.Series(right).groupby(task_of).mean().mean()
            rows.append((model is mixed, voting, order, size, faa))
    return pd.DataFrame(rows, columns=["mix_up", "voting", "order", "batch_size", "faa"])


@torch.no_grad()
def _labels(
    model: SPrompt, images: list[Image], routed: Tensor, plan: list[np.ndarray], voting: bool
) -> np.ndarray:
    bank, tasks = model.bank, routed.clone()
    for rows in plan if voting else []:
        tasks[rows] = vote(routed[rows])

    def together(rows: np.ndarray) -> Tensor:
        prefix = torch.stack([model.prompts[task] for task in tasks[rows]]).to(bank.device)
        return bank.backbone(stack([images[row] for row in rows], bank.config.image_size), prefix)

    if isinstance(bank, _MixedUp):
        features = torch.tensor(in_batches(together, np.arange(len(images)), plan)).float()
    else:
        features = bank.instructed(images, model.prompts, tasks)
    return model.readout.class_logits(features, tasks).argmax(1).numpy()
