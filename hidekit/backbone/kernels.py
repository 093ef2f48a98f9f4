"""Faster forms of a frozen block's arithmetic on a CPU with native bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GELU, Mlp
from torch import Tensor, nn


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Fused attention, except in half precision on a CPU, where its gradient is the slower one."""
    if q.device.type != "cpu" or v.dtype == torch.float32:
        return F.scaled_dot_product_attention(q, k, v)
    with torch.autocast("cpu", enabled=False):  # Scores are too large to be rounded to 8 bits.
        scores = (q.float() * q.shape[-1] ** -0.5) @ k.float().mT
        return scores.softmax(-1).to(v.dtype) @ v


def pack(block: Any) -> None:
    """Lay out a block's bf16 weights for oneDNN once, which it would otherwise do at every call."""
    block.attn.qkv, block.attn.proj = _Linear(block.attn.qkv), _Linear(block.attn.proj)
    mlp = block.mlp
    exact_gelu = (
        type(mlp) is Mlp and type(mlp.act) in (GELU, nn.GELU) and "tanh" not in repr(mlp.act)
    )
    if exact_gelu and isinstance(mlp.norm, nn.Identity):
        block.mlp = _Mlp(mlp)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False) -> Tensor:
    after: Any = ("gelu", [], "none") if gelu else ("none", [], "")
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, *after)


class _Frozen(torch.autograd.Function):
    """The weights need no gradient, so nothing is saved for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: "_Linear") -> Tensor:
        context.layer = layer
        return _product(x, layer.packed, layer.bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _product(gradient.contiguous(), context.layer.transposed, None), None


class _Linear(nn.Module):
    def __init__(self, linear: Any) -> None:
        super().__init__()
        weight, self.bias = linear.weight.data, linear.bias
        self.packed, self.transposed = (
            torch.ops.mkldnn._reorder_linear_weight(w.contiguous(), 512) for w in (weight, weight.T)
        )

    def forward(self, x: Tensor) -> Tensor:
        return _Frozen.apply(x.bfloat16(), self)


class _Mlp(nn.Module):
    def __init__(self, mlp: Mlp) -> None:
        super().__init__()
        self.fc1, self.fc2 = _Linear(mlp.fc1), _Linear(mlp.fc2)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return self.fc2(F.gelu(self.fc1(x)))
        return self.fc2(_product(x.bfloat16(), self.fc1.packed, self.fc1.bias, gelu=True))
