"""HiDe-Prompt (Wang et al., 2023, arXiv:2310.07234): S-Prompt++ with class statistics."""

from collections.abc import Sequence

import torch

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.sprompt import SPrompt
from hidekit.readout.fit import Learned, Memory
from hidekit.readout.statistics import summarise


class HiDe(SPrompt):
    """For each task: train a prompt (WTP), model its classes, refit router (TII) and head (TAP)."""

    def remember(self, task: Task, learned: Learned) -> Memory:
        return remember(self.config, self.bank, task, learned)

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        own = len(task.images)
        if task.index < len(self._adopted):
            own = self.bank.missing(task.images, self._adopted[task.index].prompt)
        return super().work(task, test_images) + own


def remember(config: Config, bank: Bank, task: Task, learned: Learned) -> Memory:
    """Replace a task's images by each class's uninstructed and instructed statistics."""
    uninstructed, instructed = (
        [summarise(rows, config.statistics, config.seed) for rows in task.by_class(features)]
        for features in (
            bank.uninstructed(task.images),
            bank.instructed(task.images, [learned.prompt], torch.zeros_like(task.labels)),
        )
    )
    return Memory(learned, uninstructed, instructed)
