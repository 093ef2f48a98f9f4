"""S-Prompt (Wang et al., 2022, arXiv:2207.12819), as the HiDe-Prompt paper adapts it.

Each task trains a prefix, a key and its rows of the head, and none of them changes afterwards. An
image receives the prefix whose key is nearest to its query. In S-Prompt only that task's classes
then compete (`head=per-task`); in S-Prompt++ all of them do (`head=trained`).
"""

from collections.abc import Sequence

from torch import Tensor

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.errors import HidekitError
from hidekit.methods.base import Method, Prediction, State, pack, unpack
from hidekit.methods.trainer import step_cost
from hidekit.methods.wtp import learn_task
from hidekit.readout.fit import Learned, Memory, Readout, fit_readout
from hidekit.readout.heads import Linear
from hidekit.readout.statistics import ClassStatistics

PROMPTS_PER_TEST_IMAGE = 1.6  # Routing changes as tasks arrive. Used only to estimate time.


class SPrompt(Method):
    """One prompt for each task, and a readout that routes images to them."""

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
        self.memories.append(self.remember(task, learned))
        self.readout = fit_readout(self.config, self.memories, self.bank.device)

    def remember(self, task: Task, learned: Learned) -> Memory:
        return Memory(learned, [], [])

    def predict(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        return predict(self.readout, self.bank, self.prompts, images, true_tasks)

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.bank.instructed(images, self.prompts, route(self.readout, self.bank, images))

    @property
    def prompts(self) -> list[Tensor]:
        return [memory.learned.prompt for memory in self.memories]

    def state(self) -> State:
        state = pack("learned", [memory.learned for memory in self.memories])
        for index, memory in enumerate(self.memories):
            state |= pack(f"uninstructed.{index}", memory.uninstructed)
            state |= pack(f"instructed.{index}", memory.instructed)
        return state | pack("router", self.readout.router) | pack("head", self.readout.head)

    def load(self, state: State) -> None:
        self.memories = [
            Memory(
                learned,
                list(unpack(state, f"uninstructed.{index}", ClassStatistics)),
                list(unpack(state, f"instructed.{index}", ClassStatistics)),
            )
            for index, learned in enumerate(unpack(state, "learned", Learned))
        ]
        router, head = (list(unpack(state, name, Linear)) for name in ("router", "head"))
        sizes = [len(memory.learned.bias) for memory in self.memories]
        self.readout = Readout(self.config, sizes, router, head)

    def adopt(self, state: State) -> None:
        self._adopted = max(self._adopted, list(unpack(state, "learned", Learned)), key=len)

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        if task.index < len(self._adopted):
            prompt = self._adopted[task.index].prompt
            prompted: float = self.bank.missing(test_images, prompt)
        else:
            prompted = len(task.images) * step_cost(self.config) * self.config.epochs
            prompted += len(test_images) * PROMPTS_PER_TEST_IMAGE
        return super().work(task, test_images) + prompted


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
