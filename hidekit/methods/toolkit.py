"""Parts that methods are often made of: LoRA, adapters, class Gaussians and stored images."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from hidekit.backbone import modules
from hidekit.backbone.bank import Bank
from hidekit.core.errors import HidekitError, check_choice
from hidekit.core.hardware import generator
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.alignment import align
from hidekit.methods.layers import Linear
from hidekit.methods.statistics import ClassStatistics, Mixtures, summarise

if TYPE_CHECKING:
    from hidekit.backbone.vit import Edit

_PARTS = {"lora": 4, "adapter": 2}  # As `modules` lays them out: down and up, in turn.


class Toolkit:
    """What every `Method` can call, beside its training loop."""

    config: Any
    kept: State
    task_sizes: list[int]
    _bank: Bank

    def new_lora(self, rank: int, blocks: int | None = None) -> Tensor:
        """A LoRA that changes nothing yet, for the first `blocks` or for all, on the CPU.

        It is [blocks, 4, rank, width]: down and up for the keys, then for the values.
        """
        return self._new_module("lora", rank, blocks)

    def new_adapter(self, rank: int, blocks: int | None = None) -> Tensor:
        """The same for an adapter beside each MLP: [blocks, 2, rank, width], down and then up."""
        return self._new_module("adapter", rank, blocks)

    def lora(self, weights: Tensor) -> "Edit":
        """The `edit` with which the backbone applies a LoRA that is shaped as `new_lora`'s."""
        return self._module_edit("lora", weights)

    def adapter(self, weights: Tensor) -> "Edit":
        """The `edit` with which the backbone applies an adapter."""
        return self._module_edit("adapter", weights)

    def pixels(self, images: Sequence[Image]) -> Tensor:
        """The images as the backbone takes them at test: uint8 [N, 3, size, size], on the CPU."""
        return self._bank.pixels(images).cpu()

    def keep_gaussians(
        self, task: Task, features: Tensor, kind: str = "covariance", name: str = "gaussians"
    ) -> None:
        """Model each of the task's classes from `features`, which has a row for each image."""
        check_choice("kind", kind, ("covariance", "variance", "centroids"))
        if features.ndim != 2 or len(features) != len(task.images):
            raise HidekitError(
                f"keep_gaussians needs a row for each of the task's {len(task.images)} images, "
                f"not {list(features.shape)}."
            )
        groups = task.by_class(features.detach().float().cpu())
        for label, rows in zip(task.classes, groups, strict=True):
            for field, tensor in summarise(rows, kind, self.config.seed)._asdict().items():
                self.kept[f"{name}.{label}.{field}"] = tensor

    def gaussians(self, name: str = "gaussians") -> Mixtures:
        """The Gaussians of all classes so far, on the backbone's device."""
        classes = []
        for label in range(sum(self.task_sizes)):
            keys = [f"{name}.{label}.{field}" for field in ClassStatistics._fields]
            if keys[0] not in self.kept:
                raise HidekitError(
                    f"Class {label} has no {name}; call keep_gaussians in every task, first."
                )
            classes.append(ClassStatistics(*(self.kept[key] for key in keys)))
        return Mixtures(classes, self._bank.device, self.task_sizes)

    def fit_head(
        self, classes: Mixtures, steps: int = 600, samples: int = 8, lr: float = 0.1
    ) -> Linear:
        """A `weight` and `bias` over all `classes`, trained on `samples` of each in every step."""
        tasks, labels = len(self.task_sizes), torch.arange(len(classes.means))
        random, stage = generator(self.config.seed, "head", tasks), f"the head of task {tasks}"
        config: Any = SimpleNamespace(align_steps=steps, align_samples=samples, align_lr=lr)
        return align(classes, labels, config, random, stage)[0]

    def _new_module(self, kind: str, rank: int, blocks: int | None) -> Tensor:
        backbone = self._bank.backbone
        blocks = backbone.depth if blocks is None else blocks
        if rank < 1 or not 1 <= blocks <= backbone.depth:
            raise HidekitError(
                f"new_{kind} needs a rank above 0 and 1 to {backbone.depth} blocks, "
                f"not {rank} and {blocks}."
            )
        return modules.low_rank((blocks, _PARTS[kind], rank, backbone.width))

    def _module_edit(self, kind: str, weights: Tensor) -> "Edit":
        backbone, shape = self._bank.backbone, list(weights.shape)
        fits = len(shape) == 4 and (shape[1], shape[3]) == (_PARTS[kind], backbone.width)
        if not fits or shape[0] > backbone.depth:
            raise HidekitError(
                f"{kind} takes [at most {backbone.depth} blocks, {_PARTS[kind]}, rank, "
                f"{backbone.width}], not {shape}."
            )
        return modules.edit(kind, weights.to(backbone.device)[None])


def has_images(kept: State, image_size: int) -> bool:
    """Whether one of the tensors is a batch of pictures, or one picture."""
    for tensor in kept.values():
        if tensor.ndim >= 3 and tensor.numel():
            last = tuple(tensor.shape[-3:])
            if last in ((3, image_size, image_size), (image_size, image_size, 3)):
                return True
            if tensor.dtype == torch.uint8 and 3 in (last[0], last[2]):
                return True
    return False
