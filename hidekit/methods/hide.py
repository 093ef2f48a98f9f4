"""HiDe-Prompt (Wang et al., 2023, arXiv:2310.07234), and the naive architecture within it."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.errors import HidekitError
from hidekit.methods.base import Method, Prediction, State
from hidekit.methods.trainer import step_cost
from hidekit.methods.wtp import learn_task
from hidekit.readout.fit import Learned, Memory, Readout, fit_readout
from hidekit.readout.heads import Linear
from hidekit.readout.statistics import ClassStatistics, summarise

PROMPTS_PER_TEST_IMAGE = 1.6  # Routing changes as tasks arrive. Used only to estimate time.


class HiDe(Method):
    """For each task: train a prompt (WTP), model its classes, refit router (TII) and head (TAP)."""

    readout: Readout

    def __init__(self, config: Config, bank: Bank) -> None:
        super().__init__(config, bank)
        self.memories: list[Memory] = []
        self._adopted: list[Learned] = []

    def learn(self, task: Task) -> None:
        if task.index < len(self._adopted):
            learned = self._adopted[task.index]
        else:
            learned = learn_task(self.config, self.bank, task, [m.learned for m in self.memories])
        self.memories.append(remember(self.config, self.bank, task, learned))
        self.readout = fit_readout(self.config, self.memories, self.bank.device)

    def predict(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        return predict(self.readout, self.bank, self.prompts, images, true_tasks)

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.bank.instructed(images, self.prompts, route(self.readout, self.bank, images))

    @property
    def prompts(self) -> list[Tensor]:
        return [memory.learned.prompt for memory in self.memories]

    def state(self) -> State:
        state = _pack("learned", [memory.learned for memory in self.memories])
        for index, memory in enumerate(self.memories):
            state |= _pack(f"uninstructed.{index}", memory.uninstructed)
            state |= _pack(f"instructed.{index}", memory.instructed)
        return state | _pack("router", self.readout.router) | _pack("head", self.readout.head)

    def load(self, state: State) -> None:
        self.memories = [
            Memory(
                learned,
                list(_unpack(state, f"uninstructed.{index}", ClassStatistics)),
                list(_unpack(state, f"instructed.{index}", ClassStatistics)),
            )
            for index, learned in enumerate(_unpack(state, "learned", Learned))
        ]
        router, head = (list(_unpack(state, name, Linear)) for name in ("router", "head"))
        self.readout = Readout(
            self.config, [len(m.instructed) for m in self.memories], router, head
        )

    def adopt(self, state: State) -> None:
        self._adopted = max(self._adopted, list(_unpack(state, "learned", Learned)), key=len)

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        if task.index < len(self._adopted):
            prompt = self._adopted[task.index].prompt
            prompted: float = self.bank.missing([*task.images, *test_images], prompt)
        else:
            prompted = len(task.images) * (step_cost(self.config) * self.config.epochs + 1)
            prompted += len(test_images) * PROMPTS_PER_TEST_IMAGE
        return super().work(task, test_images) + prompted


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


def route(
    readout: Readout, bank: Bank, images: Sequence[Image], true_tasks: Tensor | None = None
) -> Tensor:
    """The task whose prompt each image receives."""
    if readout.config.router != "true":
        return readout.task_logits(bank.uninstructed(images)).argmax(1)
    if true_tasks is None:
        raise HidekitError(
            "router=true is told each image's task, so it cannot label new images; "
            "choose from: keys, tii, lda."
        )
    return true_tasks


def predict(
    readout: Readout,
    bank: Bank,
    prompts: Sequence[Tensor],
    images: Sequence[Image],
    true_tasks: Tensor | None = None,
) -> Prediction:
    """i = argmax ω(f(x)), then ψ(f(x; p_i)) over all seen classes."""
    tasks = route(readout, bank, images, true_tasks)
    return Prediction(readout.class_logits(bank.instructed(images, prompts, tasks), tasks), tasks)


def _pack(name: str, items: Sequence[Any]) -> State:
    """Named tuples of tensors as `name.index.field`."""
    return {
        f"{name}.{index}.{field}": tensor
        for index, item in enumerate(items)
        for field, tensor in item._asdict().items()
    }


def _unpack(state: State, name: str, kind: Any) -> Iterator[Any]:
    for index in count():
        if f"{name}.{index}.{kind._fields[0]}" not in state:
            return
        yield kind(*(state[f"{name}.{index}.{field}"] for field in kind._fields))
