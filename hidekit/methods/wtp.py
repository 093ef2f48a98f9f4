"""Within-task prediction (WTP): learning one task's prompt and its rows of the head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.backbone import modules
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.stream import Task
from hidekit.hardware import generator
from hidekit.methods.losses import CR
from hidekit.methods.trainer import Batch, Optimiser, train
from hidekit.readout.fit import Learned
from hidekit.readout.heads import learn_key


def ensemble(own: Tensor, earlier: Sequence[Tensor], kind: str, alpha: float) -> Tensor:
    """p_t from e_t and the `earlier` e_i: the paper sums them, the released code averages."""
    if kind == "none" or not earlier:
        return own
    total = torch.stack(list(earlier)).sum(0)
    return alpha * (total if kind == "sum" else total / len(earlier)) + (1 - alpha) * own


class WithinTask:
    """The tensors that a new task trains, and their loss: Eq. (10)."""

    def __init__(self, config: Config, bank: Bank, classes: int, past: Sequence[Learned]) -> None:
        self.config, self.backbone = config, bank.backbone
        device, width = self.backbone.device, self.backbone.width
        first = modules.start(config, width, generator(config.seed, "prompt"))
        self.own = (past[-1].own if past else first).to(device, copy=True).requires_grad_()
        # Only this task's rows exist, which is what masking the other logits amounts to.
        self.weight = torch.zeros(classes, width, device=device, requires_grad=True)
        self.bias = torch.zeros(classes, device=device, requires_grad=True)
        self.earlier = [task.own.to(device) for task in past]
        self.old_means = torch.cat([torch.zeros(0, width), *(t.means for t in past)]).to(device)
        groups = [([self.own], config.lr), ([self.weight, self.bias], config.head_lr)]
        self.optimiser = Optimiser(groups, bank.precision)

    def prompt(self) -> Tensor:
        return ensemble(self.own, self.earlier, self.config.ensemble, self.config.alpha)

    def loss(self, batch: Batch) -> Tensor:
        config = self.config
        features = modules.instructed(
            self.backbone, config.module, batch.pixels, self.prompt()[None], tokens=batch.tokens
        )
        loss = F.cross_entropy(F.linear(features, self.weight, self.bias), batch.labels)
        if config.cr_weight:
            cr = CR[config.cr_form](features, self.old_means, config.cr_temperature)
            loss = loss + config.cr_weight * cr
        return loss


def learn_module(config: Config, bank: Bank, task: Task, past: Sequence[Learned]) -> Learned:
    """Train on `task`, given what earlier tasks left. The key and the means stay empty."""
    model = WithinTask(config, bank, len(task.classes), past)
    stage = f"WTP of task {task.index + 1}"
    train(task, model.loss, model.optimiser, config, model.backbone, stage)
    prompt, own, weight, bias = (
        tensor.detach().cpu() for tensor in (model.prompt(), model.own, model.weight, model.bias)
    )
    if config.ensemble == "mean":  # The released code keeps the mixture in place of e_t.
        own = prompt
    return Learned(prompt, own, weight, bias, bias[:0], weight[:0])


def learn_task(config: Config, bank: Bank, task: Task, past: Sequence[Learned]) -> Learned:
    """The task's module and its key, and for CR its class means."""
    learned = learn_module(config, bank, task, past)
    key = learn_key(bank.uninstructed(task.images), generator(config.seed, "key", task.index))
    if not config.cr_weight:
        return learned._replace(key=key)
    instructed = bank.instructed(task.images, [learned.prompt], torch.zeros_like(task.labels))
    means = torch.stack([rows.mean(0) for rows in task.by_class(instructed)])
    return learned._replace(key=key, means=means)
