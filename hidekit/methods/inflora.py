"""InfLoRA, interference-free low-rank adaptation (Liang and Li, 2024, arXiv:2404.00228).

A task adds a branch B·A to every block's key and value projections, and trains only B. A is set
beforehand: it spans what the task's inputs use most, at right angles to those of earlier tasks.
The branches merge into one update, so a prediction takes one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.core import progress
from hidekit.core.hardware import send
from hidekit.core.settings import Rows
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.base import Config
from hidekit.methods.heads import WithHead, new_head
from hidekit.methods.optimiser import Terms
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import Batch, Loop

if TYPE_CHECKING:
    from hidekit.backbone.vit import Edit

_EPSILON = 0.95  # The share of the first task's inputs that is protected. It rises towards 1.


def directions(inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """What `memory` leaves of `inputs`: directions as columns, and the share that each holds."""
    left, values, _ = torch.linalg.svd(inputs - memory @ (memory.T @ inputs))
    return left, values.square() / inputs.square().sum()


def design(inputs: Tensor, memory: Tensor, rank: int) -> Tensor:
    """A, as [rank, width], from the second moment of a block's `inputs`."""
    left, _ = directions(inputs, memory)
    return left[:, :rank].T / 3**0.5  # As long as the rows with which a LoRA starts.


def expand(memory: Tensor, inputs: Tensor, threshold: float) -> Tensor:
    """DualGPM: add directions to the basis `memory` until it holds `threshold` of `inputs`.

    As in the authors' code, the first task stops one short of that.
    """
    left, shares = directions(inputs, memory)
    held_before = 1 - shares.sum() + shares.cumsum(0) - shares
    count = int((held_before < threshold).sum())
    return torch.cat([memory, left[:, : count if memory.numel() else max(count - 1, 1)]], dim=1)


def branches(factors: Sequence[Tensor], block: int, site: str, x: Tensor, y: Tensor) -> Tensor:
    """`factors` are A [blocks, rows, width] and Bᵀ [blocks, rows, 2 · width], of all tasks."""
    if site != "qkv":
        return y
    down, up = (factor[block] for factor in factors)
    return y + F.pad(x @ down.T @ up, (x.shape[-1], 0))  # The queries stay as they are.


class InfLoRA(WithHead):
    name, title, colour = "inflora", "InfLoRA", "#6A3D9A"

    @dataclass
    class Settings(Loop):
        rank: Rows = 10

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.published:
                self.lr = self.head_lr = 0.0005
                self.schedule, self.epochs = "quarter-cosine", 20
            else:
                self.lr = 0.001
            if case.tuned and case.backbone == "dinov2-small":
                self.lr = 0.0003
            if case.tuned and case.backbone == "sup-21k":
                self.lr = 0.003

    def learn(self, task: Task) -> None:
        config, backbone, head = self.config, self.backbone, new_head(self, task)
        device, depth, width = backbone.device, backbone.depth, backbone.width
        if task.index == 0:
            self.kept["down"], self.kept["up"] = (torch.zeros(depth, 0, n * width) for n in (1, 2))
            self.kept |= {f"memory.{i}": torch.zeros(width, 0).double() for i in range(depth)}
        memories = [self.kept[f"memory.{block}"] for block in range(depth)]
        rows = list(map(partial(design, rank=config.rank), self._inputs(task), memories))
        down = send(torch.cat([self.kept["down"], torch.stack(rows).float()], dim=1), device)
        old = send(self.kept["up"], device)
        new = torch.zeros(depth, len(rows[0]), 2 * width, device=device).requires_grad_()

        def loss(batch: Batch) -> Terms:
            edit = partial(branches, [down, torch.cat([old, new], dim=1)])
            h = backbone(batch.pixels, edit=edit, tokens=batch.tokens)
            return {"cross-entropy": F.cross_entropy(F.linear(h, *head), batch.labels)}

        groups = [([new], config.lr), ([*head], config.head_lr)]
        self.minimise(task, loss, self.optimiser(groups))
        self.kept |= {"down": down.cpu(), "up": torch.cat([old, new.detach()], dim=1).cpu()}
        self.keep_head(head)
        threshold = _EPSILON + (1 - _EPSILON) * task.index / max(config.tasks, task.index + 1)
        for block, inputs in enumerate(self._inputs(task)):
            self.kept[f"memory.{block}"] = expand(memories[block], inputs, threshold)

    def features(self, images: Sequence[Image]) -> Tensor:
        edit = self._merged()
        return self.extract(images, lambda pixels: self.backbone(pixels, edit=edit))

    def _merged(self) -> "Edit":
        return partial(branches, [send(self.kept[k], self.bank.device) for k in ("down", "up")])

    @torch.no_grad()
    def _inputs(self, task: Task) -> Tensor:
        """Σ x·xᵀ over all the tokens that enter each block's attention: [blocks, width, width]."""
        backbone, merged, size = self.backbone, self._merged(), self.bank.batch_size
        sums = torch.zeros(backbone.depth, backbone.width, backbone.width, device=backbone.device)

        def watch(block: int, site: str, x: Tensor, y: Tensor) -> Tensor:
            if site == "qkv":
                sums[block].addmm_(x.flatten(0, 1).T, x.flatten(0, 1))
            return merged(block, site, x, y)

        for start in range(0, len(task.images), size):  # The bank would pad the last batch.
            pixels = self.bank.pixels(task.images[start : start + size])
            backbone(pixels, edit=watch)
            progress.advance(f"inputs of task {task.index + 1}", len(pixels))
        return sums.cpu().double()

    @classmethod
    def needs_two_classes(cls, config: Config) -> bool:
        return True
