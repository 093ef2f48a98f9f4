"""What a method's logits mean in each scenario (the HiDe-Prompt paper's Appendix A).

A method always learns new classes. In a domain-incremental stream those are the pairs of a domain
and a class, so every method serves every scenario unchanged.
"""

import torch
from torch import Tensor

from hidekit.data.stream import class_tasks
from hidekit.methods.base import Prediction


def over_domains(logits: Tensor, classes: int) -> Tensor:
    """P(y) = Σ_i P(y | i)·P(i), from [N, domains · classes] to [N, classes]."""
    return logits.unflatten(1, (-1, classes)).logsumexp(1)


def conclude(
    prediction: Prediction, scenario: str, task_sizes: list[int], given: Tensor | None
) -> Prediction:
    """The scenario's answer. Only the task-incremental one reads the `given` tasks."""
    logits = prediction.logits
    if scenario == "domain":
        return Prediction(over_domains(logits, task_sizes[0]), prediction.tasks)
    if scenario == "task":
        assert given is not None
        others = class_tasks(task_sizes)[: logits.shape[1]] != given[:, None]
        return Prediction(logits.masked_fill(others, -torch.inf), given)
    return prediction
