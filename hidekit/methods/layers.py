"""Linear layers as plain tensors."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor  # [outputs]


class Layers(list[Linear]):
    """One linear layer, or several with GELU between them."""

    def __call__(self, features: Tensor) -> Tensor:
        """Logits. They are summed in float64, where the batch's shape leaves no visible trace."""
        x = features.cpu().double()
        for index, (weight, bias) in enumerate(self):
            x = F.linear(F.gelu(x) if index else x, weight.double(), bias.double())
        return x.float()
