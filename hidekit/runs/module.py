"""A finished run's model as a `torch.nn.Module`."""

from typing import Any

import torch
from torch import Tensor, nn

from hidekit.backbone.bank import Live
from hidekit.core.errors import HidekitError
from hidekit.core.tensors import State
from hidekit.data.images import centre, resize
from hidekit.methods.base import Method
from hidekit.runs.scoring import conclude


class Classifier(nn.Module):
    """From pixels [N, 3, H, W], as uint8 or as floats from 0 to 1, to logits [N, classes].

    Gradients reach the pixels. `to` moves the backbone; what the method kept stays on the CPU, and
    is the module's extra state.
    """

    def __init__(self, method: Method, classes: list[str]) -> None:
        super().__init__()
        self.classes, self._source = classes, method
        self.backbone = method._bank.load_backbone(trainable=False)
        self._bank = Live(method._bank, self.backbone)
        self.set_extra_state(method.kept)
        self(torch.zeros(1, 3, 8, 8), 1)  # A method that trains the backbone loads its copy now.
        self.trained = nn.ModuleList(self._bank.copies).requires_grad_(False)

    def forward(self, pixels: Tensor, task: Any = None) -> Tensor:
        """Only a run that is told each image's `task` (from 1) reads it."""
        config, device = self._method.config, self.backbone.device
        if pixels.ndim != 4 or pixels.shape[1] != 3:
            raise HidekitError(f"Expected pixels of [N, 3, H, W], not {list(pixels.shape)}.")
        if task is None and config.scenario == "task":
            raise HidekitError("This run is task-incremental: give task, from 1.")
        x, self._bank.device = pixels.to(device), device
        x = x * 255 if x.is_floating_point() else x
        x = resize(centre(x, min(x.shape[2:])), config.image_size, config.test_crop)
        given = None if task is None else torch.as_tensor(task).cpu().expand(len(x)) - 1
        images: Any = x
        prediction = conclude(self._method, self._method.prediction(images, given), given)
        return prediction.logits.to(pixels.device)

    def get_extra_state(self) -> State:
        return self._method.kept

    def set_extra_state(self, state: State) -> None:
        kept = {name: tensor.cpu().clone() for name, tensor in state.items()}
        self._method = type(self._source)(self._source.config, self._bank, kept)
        self._method.task_sizes = self._source.task_sizes
