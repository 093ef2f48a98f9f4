"""What a run asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.readout.heads import Linear, classify

State = dict[str, Tensor]


class Prediction(NamedTuple):
    logits: Tensor  # [N, classes seen]
    tasks: Tensor  # The task inferred for each image: [N]


class Method(ABC):
    """Learns tasks in order, seeing each one's images once and never again."""

    def __init__(self, config: Config, bank: Bank) -> None:
        self.config, self.bank = config, bank

    @abstractmethod
    def learn(self, task: Task) -> None: ...

    @abstractmethod
    def predict(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        """Each image on its own. Only a readout that says it is an oracle may use `true_tasks`."""

    @abstractmethod
    def state(self) -> State:
        """All that is needed to predict and to learn the next task, without the backbone."""

    @abstractmethod
    def load(self, state: State) -> None: ...

    def features(self, images: Sequence[Image]) -> Tensor:
        """What the head reads: [N, width]."""
        return self.bank.uninstructed(images)

    def adopt(self, state: State) -> None:  # noqa: B027
        """Take what can be reused from a run that differs from this one only in its readout."""

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        """About how many forward passes of one image the task and its test images will cost."""
        return self.bank.missing([*task.images, *test_images], None)


class Kept(Method):
    """A method whose whole state is named tensors, among them `task_sizes`.

    It has no router: an image's task is that of its best class.
    """

    def __init__(self, config: Config, bank: Bank) -> None:
        super().__init__(config, bank)
        self.kept: State = {}

    def predict(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        logits = self.score(self.features(images))
        return Prediction(logits, class_tasks(self.kept["task_sizes"].tolist())[logits.argmax(1)])

    def score(self, features: Tensor) -> Tensor:
        """Logits over the classes seen; by default, from the linear head `weight` and `bias`."""
        return classify([Linear(self.kept["weight"], self.kept["bias"])], features)

    def append(self, name: str, rows: Tensor) -> Tensor:
        self.kept[name] = torch.cat([self.kept[name], rows]) if name in self.kept else rows
        return self.kept[name]

    def state(self) -> State:
        return self.kept

    def load(self, state: State) -> None:
        self.kept = state


def pack(name: str, items: Sequence[Any]) -> State:
    """Named tuples of tensors as `name.index.field`."""
    return {
        f"{name}.{index}.{field}": tensor
        for index, item in enumerate(items)
        for field, tensor in item._asdict().items()
    }


def unpack(state: State, name: str, kind: Any) -> Iterator[Any]:
    for index in count():
        if f"{name}.{index}.{kind._fields[0]}" not in state:
            return
        yield kind(*(state[f"{name}.{index}.{field}"] for field in kind._fields))
