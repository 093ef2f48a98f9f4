"""Within-task prediction (WTP, Eq. 10): a task's prompt, with the ensemble and CR (Eq. 9)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from hidekit.backbone import modules
from hidekit.backbone.bank import Bank
from hidekit.core.hardware import generator, send
from hidekit.core.settings import Rows
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config, Method, unpack
from hidekit.methods.heads import new_head
from hidekit.methods.optimiser import Terms
from hidekit.methods.trainer import Batch, Loop, Prefix

LEARNED = "learned."  # How the names of the kept tensors begin that no readout affects.


class Learned(NamedTuple):
    """What training on one task yields. No readout setting affects it."""

    prompt: Tensor  # p_t, or another module: [blocks, parts, rows, width]
    own: Tensor  # e_t, the task's own part of p_t, which later prompts inherit
    weight: Tensor  # The task's rows of the head: [classes, width]
    bias: Tensor
    key: Tensor  # [width]
    means: Tensor  # Instructed class means or centroids, for later tasks' CR: [rows, width]


def ensemble(latest: Tensor, earlier: Sequence[Tensor], kind: str, alpha: float) -> Tensor:
    """p_t = α·Σ e_i + (1 − α)·e_t, as in Section 4.2. The released code averages the e_i."""
    if kind == "none" or not earlier:
        return latest
    total = torch.stack(list(earlier)).sum(0)
    return alpha * (total if kind == "sum" else total / len(earlier)) + (1 - alpha) * latest


def cr_paper(features: Tensor, old_means: Tensor, temperature: float) -> Tensor:
    """Eq. 9, for `features` [B, d] and `old_means` [C, d]. It is zero in the first task."""
    if not len(old_means):
        return features.new_zeros(())
    scores = features @ torch.cat([old_means, features]).T / temperature  # [B, C + B]
    return scores.log_softmax(1)[:, : len(old_means)].mean(1).sum()


def cr_code(features: Tensor, old_means: Tensor, temperature: float) -> Tensor:
    """The released code's form: every mean and every feature should be most like itself."""
    rows = torch.cat([old_means, features])  # [C + B, d]
    return F.cross_entropy(rows @ rows.T / temperature, torch.arange(len(rows), device=rows.device))


class WithinTask(Method):
    """Each task trains a prompt, which starts from the last one and then never changes."""

    @dataclass
    class Settings(Prefix, Loop):
        module: Literal["prefix", "input", "lora", "adapter", "film"] = "prefix"
        rank: Rows = 8
        ensemble: Literal["mean", "sum", "none"] = "mean"
        alpha: Annotated[float, Field(ge=0, le=1)] = 0.1

    def __init__(
        self,
        config: Config,
        bank: Bank,
        kept: State,
        task_sizes: list[int],
        reused: State | None = None,
    ) -> None:
        """`reused` holds the `LEARNED` tensors of a run that differs only in its readout."""
        super().__init__(config, bank, kept, task_sizes)
        self.reused = reused or {}

    @cached_property
    def learned(self) -> list[Learned]:
        return list(unpack(self.kept, "learned", Learned))[: len(self.task_sizes)]

    @property
    def prompts(self) -> list[Tensor]:
        return [task.prompt for task in self.learned]

    def learned_prompts(self) -> Tensor:
        return torch.stack(self.prompts)

    def features_in_tasks(self, images: Sequence[Image], tasks: Tensor) -> Tensor:
        return self.bank.instructed(images, self.prompts, tasks)

    def reuse(self, task: Task) -> Learned | None:
        return dict(enumerate(unpack(self.reused, "learned", Learned))).get(task.index)

    def regularisation(self, features: Tensor, labels: Tensor) -> Terms:
        """What joins the cross-entropy."""
        return {}

    def wtp(self, task: Task) -> Learned:
        """Train the task's prompt and its rows of the head. The key and the means stay empty."""
        config, backbone = self.config, self.backbone
        earlier = [send(task.own, backbone.device) for task in self.learned]
        first = modules.start(config, backbone.width, generator(config.seed, "prompt"))
        latest = (earlier[-1].clone() if earlier else first.to(backbone.device)).requires_grad_()
        head = new_head(self, task)

        def mixed() -> Tensor:
            return ensemble(latest, earlier, config.ensemble, config.alpha)

        def loss(batch: Batch) -> Terms:
            h = modules.instructed(
                backbone, config.module, batch.pixels, mixed()[None], tokens=batch.tokens
            )
            terms = {"cross-entropy": F.cross_entropy(F.linear(h, *head), batch.labels)}
            return terms | self.regularisation(h, batch.labels + task.classes.start)

        groups = [([latest], config.lr), ([*head], config.head_lr)]
        self.minimise(task, loss, self.optimiser(groups), phase="WTP")
        prompt, e, weight, bias = (tensor.detach().cpu() for tensor in (mixed(), latest, *head))
        # The released code keeps the mixture in place of e_t.
        e = prompt if config.ensemble == "mean" else e
        return Learned(prompt, e, weight, bias, bias[:0], weight[:0])
