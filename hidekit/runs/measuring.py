"""Learning and testing from nothing, while counting what that takes."""

import resource
import sys
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hidekit.backbone.bank import Bank
from hidekit.backbone.vit import Backbone, Passes, counting
from hidekit.core import progress
from hidekit.core.tensors import State
from hidekit.data.division import load_stream
from hidekit.methods.base import Method, learn_task
from hidekit.methods.finetune import Joint
from hidekit.runs.config import Config
from hidekit.runs.scoring import predict


class _TimedBank(Bank):
    """It has no folder, fills no batch up with copies, and knows how long loading weights took."""

    def __init__(self, config: Config, tag: str | None) -> None:
        super().__init__(config, None, tag)
        self._padded = False
        self._loading = 0.0

    def load_backbone(self, trainable: bool) -> Backbone:
        started = perf_counter()
        backbone = super().load_backbone(trainable)
        self._loading += perf_counter() - started
        return backbone

    def forget(self) -> None:
        self._tables.clear()
        self.memory.clear()

    def clock(self) -> float:
        """Seconds, on a clock that stands still while weights are loaded."""
        return perf_counter() - self._loading


def measure(method: type[Method], config: Config, tag: str | None = None) -> dict[str, Any]:
    """`probes.resources`, in this process. The peak of memory is that of the process's life."""
    stream, bank = load_stream(config), _TimedBank(config, tag)
    updated: set[Tensor] = set()

    def note_parameters(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimiser.param_groups:
            updated.update(tensor for tensor in group["params"] if tensor.grad is not None)

    kept: State = {}
    most_parameters, started = 0, bank.clock()
    with (
        register_optimizer_step_pre_hook(note_parameters),
        progress.setting(counting, Passes()) as training,
    ):
        for index in range(len(stream.task_sizes)):
            learner = method(config, bank, kept, stream.task_sizes[: index + 1])
            task = stream.whole() if isinstance(learner, Joint) else stream.task(index)
            kept = learn_task(learner, task)
            most_parameters = max(most_parameters, sum(tensor.numel() for tensor in updated))
            updated.clear()
            del learner  # It may hold a copy of the backbone.
    training_seconds = bank.clock() - started

    bank.forget()  # A test image may be a copy of a training image.
    started = bank.clock()
    with progress.setting(counting, Passes()) as testing:
        model = method(config, bank, dict(kept), stream.task_sizes)
        predict(model, stream.test.images, stream.test.tasks)
    test_seconds = bank.clock() - started

    return {
        "trained_parameters": most_parameters,
        "kept_bytes": sum(tensor.nbytes for tensor in kept.values()),
        "peak_bytes": _peak_bytes(bank.device),
        "training_passes": training.count / len(stream.train),
        "test_passes": testing.count / len(stream.test),
        "training_seconds": training_seconds,
        "test_milliseconds": 1000 * test_seconds / len(stream.test),
        "machine": f"{_device_name(bank.device)} in {bank.precision}",
    }


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return "one CPU thread" if threads == 1 else f"{threads} CPU threads"
    return device.type
