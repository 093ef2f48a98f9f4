"""What voting and the axis mix-up of published code add to accuracy. They exist only here."""

from collections.abc import Sequence
from itertools import product
from statistics import fmean

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hidekit.backbone.bank import Bank
from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.data.images import Image
from hidekit.data.stream import Split
from hidekit.methods.base import Prediction, learn_task
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import probe, view
from hidekit.probes.audit import ORDERS, batches, in_batches
from hidekit.runs.comparing import compare
from hidekit.runs.run import Run
from hidekit.runs.scoring import marked
from hidekit.runs.shelf import Shelf, in_words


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


@probe
def leakage(run: Run, batch_size: int = 24) -> pd.DataFrame:
    """FAA with and without the `mix_up` and `voting`, for each `order` of the test images.

    Its `difference` from that of images alone has a paired interval, from `low` to `high`. It
    trains the run again with the mix-up, and stores nothing. As in the released code, that
    model also mixes up its class statistics and its test batches, whose size there is 24.
    """
    if batch_size < 2:
        raise HidekitError(f"An image needs neighbours: batch_size={batch_size} must be above 1.")
    honest, test = view(run, TaskPrompts)
    if (run.config.module, run.config.scenario) != ("prefix", "class"):
        raise HidekitError(
            "These faults are those of class-incremental code with prefixes; "
            "audit any other run with batch_dependence."
        )
    stream, bank, kept = run._stream, _MixedUp(honest.bank, batch_size), dict[str, Tensor]()

    def with_mix_up(tasks: int) -> TaskPrompts:
        return type(honest)(run.config, bank, kept, stream.task_sizes[:tasks])

    rows, records = [], []
    seconds = Shelf(run.folder.parent).seconds(run.config, again=True)
    progress.say(f"Training again with the mix-up: {in_words(seconds)} here, and then testing.")
    with progress.job(honest.passes_per_image(run.config)[0] * len(stream.train) + 10 * len(test)):
        for index in range(len(stream.task_sizes)):
            kept = learn_task(with_mix_up(index + 1), stream.task(index))
        for model, (voting, order) in product(
            [honest, with_mix_up(len(stream.task_sizes))],
            [(False, "alone"), *product([False, True], ORDERS)],
        ):
            size = 1 if order == "alone" else batch_size
            plan = batches(len(test), size, order, test.tasks.numpy(), run.config.seed)
            scores = marked(_predict(model, test, plan, voting), test)
            records.append(run.record | scores | {"faa": (faa := fmean(scores["accuracy"]))})
            gain = compare(records[-1], records[0])[["difference", "low", "high"]]
            rows.append((model is not honest, voting, order, size, faa, *gain))
    return pd.DataFrame(
        rows, columns=["mix_up", "voting", "order", "batch_size", "faa", *gain.index]
    )


@torch.no_grad()
def _predict(model: TaskPrompts, test: Split, plan: list[np.ndarray], voting: bool) -> Prediction:
    bank, tasks = model.bank, model.route(test.images, test.tasks).clone()
    for rows in plan if voting else []:
        tasks[rows] = vote(tasks[rows])

    def together(rows: np.ndarray) -> Tensor:
        prefix = torch.stack([model.prompts[task] for task in tasks[rows]]).to(bank.device)
        return bank.backbone(bank.pixels([test.images[row] for row in rows]), prefix)

    if isinstance(bank, _MixedUp):
        features = torch.tensor(in_batches(together, np.arange(len(test)), plan)).float()
    else:
        features = model.features_in_tasks(test.images, tasks)
    return Prediction(model.class_logits(features, tasks), tasks, features)
