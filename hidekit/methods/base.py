"""What a run asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task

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
