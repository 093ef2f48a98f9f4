"""What the prompt swap and voting of published code add to accuracy. They exist only here."""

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
from hidekit.core.hardware import send
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Split
from hidekit.methods.base import Prediction, learn_task
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import probe, view
from hidekit.probes.audit import ORDERS, batches
from hidekit.runs.comparing import compare
from hidekit.runs.records import Record
from hidekit.runs.run import Run
from hidekit.runs.scoring import marked
from hidekit.runs.shelf import Shelf, in_words

Batches = list[np.ndarray]


def swap(pairs: Tensor) -> Tensor:
    """`pairs` [B, 2, ...], as if reshaped from (2, B) to (B, 2) in place of being transposed.

    Four images receive (K0, K1), (K2, K3), (V0, V1) and (V2, V3) as their keys and values.
    """
    return pairs.transpose(0, 1).reshape(pairs.shape)


def vote(tasks: Tensor) -> Tensor:
    """Every image receives the batch's most frequent choice."""
    return tasks.bincount().argmax().expand_as(tasks)


@probe
def as_published(run: Run, batch_size: int = 24) -> pd.DataFrame:
    """For each `class`, which test images are `correct` (1) when evaluated as published.

    The run is trained again with the prompt swap, and tested in batches of one task each. For
    `with_own_prompt`, the same model gives each image only rows of the prompt chosen for it.
    """
    model, test = _trained_with_swap(run, batch_size), run._stream.test
    plan = batches(len(test), batch_size, "task-sorted", test.tasks.numpy(), run.config.seed)
    tasks = model.route(test.images, test.tasks)
    table = pd.DataFrame({"class": run.classes})
    for column, neighbours in (("correct", True), ("with_own_prompt", False)):
        features = _swapped_features(model, test, tasks, plan, neighbours)
        table[column] = _scores(model, test, tasks, features)["correct"]
    return table


@probe
def leakage(run: Run, batch_size: int = 24) -> pd.DataFrame:
    """FAA with and without the prompt swap (`mix_up`) and `voting`, for each `order` of the images.

    Its `difference` from that of images alone has a paired interval, from `low` to `high`. It
    trains the run again with the swap, and stores nothing.
    """
    swapped = _trained_with_swap(run, batch_size)
    honest, test = view(run, TaskPrompts)
    rows, records = [], []
    for model, (voting, order) in product(
        [honest, swapped], [(False, "alone"), *product([False, True], ORDERS)]
    ):
        size = 1 if order == "alone" else batch_size
        plan = batches(len(test), size, order, test.tasks.numpy(), run.config.seed)
        tasks = model.route(test.images, test.tasks).clone()
        if voting:
            for batch in plan:
                tasks[batch] = vote(tasks[batch])
        if model is swapped:
            features = _swapped_features(model, test, tasks, plan)
        else:
            features = model.features_in_tasks(test.images, tasks)
        scores = _scores(model, test, tasks, features)
        faa = fmean(scores["accuracy"])
        records.append(run.record | scores | {"faa": faa})
        gain = compare(records[-1], records[0])[["difference", "low", "high"]]
        rows.append((model is swapped, voting, order, size, faa, *gain))
    columns = ["mix_up", "voting", "order", "batch_size", "faa", "difference", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


class _SwappingBank(Bank):
    """Every prompted pass has the swap, and none reaches the stored bank."""

    def __init__(self, honest: Bank, batch_size: int) -> None:
        super().__init__(honest.config)
        self._honest, self.batch_size, self._padded = honest, batch_size, False
        self.backbone.register_forward_pre_hook(self._swap_prefix)

    def uninstructed(self, images: Sequence[Image]) -> Tensor:
        return self._honest.uninstructed(images)

    @staticmethod
    def _swap_prefix(_: object, arguments: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        pixels, prefix = arguments
        pairs = prefix.expand(len(pixels), -1, -1, -1, -1).transpose(1, 2)
        return pixels, swap(pairs).transpose(1, 2)


def _trained_with_swap(run: Run, batch_size: int) -> TaskPrompts:
    """As in the released code, the swap also shapes the training and the class statistics."""
    if batch_size < 2:
        raise HidekitError(f"An image needs neighbours: batch_size={batch_size} must be above 1.")
    honest, _ = view(run, TaskPrompts)
    config, stream = run.config, run._stream
    if (config.module, config.scenario) != ("prefix", "class"):
        raise HidekitError(
            "These faults are those of class-incremental code with prefixes; "
            "audit any other run with batch_dependence."
        )
    seconds = Shelf(run.folder.parent).seconds(config, again=True)
    progress.say(f"Training again with the prompt swap: {in_words(seconds)} here, then testing.")
    bank = _SwappingBank(honest.bank, batch_size)
    kept: State = {}
    with progress.job(honest.passes_per_image(config)[0] * len(stream.train)):
        for index in range(len(stream.task_sizes)):
            model = type(honest)(config, bank, kept, stream.task_sizes[: index + 1])
            kept = learn_task(model, stream.task(index))
    return type(honest)(config, honest.bank, kept, stream.task_sizes)


def _swapped_features(
    model: TaskPrompts, test: Split, tasks: Tensor, plan: Batches, neighbours: bool = True
) -> Tensor:
    """The features of images that were routed to `tasks`, and passed in the batches of `plan`."""
    # For each image's keys and values: whose prompt they come from, and which half of it.
    lenders, halves = tasks[:, None].repeat(1, 2), torch.arange(2).repeat(len(tasks), 1)
    for batch in plan:
        halves[batch] = swap(halves[batch])
        if neighbours:
            lenders[batch] = swap(lenders[batch])
    bank = model.bank
    by_half = send(torch.stack(model.prompts).transpose(1, 2).flatten(0, 1), bank.device)

    def forward(pixels: Tensor, chosen: Tensor) -> Tensor:
        return bank.backbone(pixels, by_half[send(chosen, bank.device)].transpose(1, 2))

    return bank.passing(test.images, forward, 2 * lenders + halves)


@torch.no_grad()
def _scores(model: TaskPrompts, test: Split, tasks: Tensor, features: Tensor) -> Record:
    return marked(Prediction(model.class_logits(features, tasks), tasks, features), test)
