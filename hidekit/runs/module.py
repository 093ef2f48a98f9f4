"""A finished run's model as a `torch.nn.Module`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hidekit.backbone.bank import Live
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import float32_by_default
from hidekit.core.tensors import State
from hidekit.data.decoding import OVERSHOOT, as_uint8
from hidekit.data.images import centre, resize
from hidekit.methods.base import Method
from hidekit.runs.scoring import conclude


class _OfTensors(Live):
    """Here an image is a tensor [3, size, size] that is ready for the backbone."""

    def pixels(self, images: Sequence[Any]) -> Tensor:
        return torch.stack(list(images))


class Classifier(nn.Module):
    """From pixels [N, 3, H, W], as uint8 or as floats from 0 to 1, to logits [N, classes].

    Gradients reach the pixels. `to` moves the backbone; what the method kept stays on the CPU, and
    is the module's extra state.
    """

    _method: Method | None

    @float32_by_default()
    def __init__(self, method: Method, classes: list[str]) -> None:
        super().__init__()
        self.classes, self._config, self._task_sizes = classes, method.config, method.task_sizes
        self._method_class = type(method)
        self.backbone = method._bank.load_backbone(trainable=False)
        self._bank = _OfTensors(method._bank, self.backbone)
        self.set_extra_state(method.kept)
        self(torch.zeros(1, 3, 8, 8), 1)  # A method that trains the backbone loads its copy now.
        self.trained = nn.ModuleList(self._bank.copies).requires_grad_(False)

    @float32_by_default()
    def forward(self, pixels: Tensor, task: Any = None) -> Tensor:
        """Only a run that is told each image's `task` (from 1) reads it."""
        config, device = self._config, self.backbone.device
        if pixels.ndim != 4 or pixels.shape[1] != 3:
            raise HidekitError(f"Expected pixels of [N, 3, H, W], not {list(pixels.shape)}.")
        if task is None and config.scenario == "task":
            raise HidekitError("This run is task-incremental: give task, from 1.")
        x, self._bank.device = _as_levels(pixels).to(device), device
        images: Any = resize(
            centre(x, min(x.shape[2:])), config.image_size, config.test_crop
        ).unbind()
        given = None if task is None else torch.as_tensor(task).cpu().expand(len(x)) - 1
        method = self._method = self._method or self._new_method()
        logits = conclude(method, method.prediction(images, given), given).logits
        return logits.to(pixels.device)

    def get_extra_state(self) -> State:
        return self._kept

    def set_extra_state(self, state: State) -> None:
        self._kept = {name: tensor.cpu().clone() for name, tensor in state.items()}
        self._method = None

    def _new_method(self) -> Method:
        return self._method_class(self._config, self._bank, self._kept, self._task_sizes)

    def __getstate__(self) -> dict[str, Any]:
        """The method may hold functions that cannot be pickled, so a copy makes its own."""
        return super().__getstate__() | {"_method": None}


def _as_levels(pixels: Tensor) -> Tensor:
    """From 0 to 255, by the rule of `as_uint8`, but unrounded and with gradients."""
    if pixels.dtype == torch.uint8:
        return pixels
    if pixels.is_floating_point() and pixels.min() >= -OVERSHOOT and pixels.max() <= 1 + OVERSHOOT:
        return (pixels.float() * 255).clamp(0, 255)
    as_uint8(pixels.detach().float().cpu().numpy())  # It refuses all but whole levels.
    return pixels.float()
