"""Compiling the blocks for training."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

_compiled = cache(lambda function: torch.compile(function, dynamic=False))


class Compiler:
    """Compiles for one shape: a training batch of `images`, once that is set.

    A last, smaller batch and all passes without gradients stay uncompiled, so a stored feature
    never depends on the compiler.
    """

    images: int | None = None

    def call(self, function: Callable[..., Tensor], model: Any, x: Tensor, *rest: Any) -> Tensor:
        if len(x) != self.images or not torch.is_grad_enabled():
            return function(model, x, *rest)
        compiled = _compiled(function)
        with torch._dynamo.config.patch(suppress_errors=True):  # Without a compiler, it runs as is.
            return compiled(model, x, *rest)
