"""Faster forms of a frozen block's arithmetic on an x86 CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import GELU, Mlp
from torch import Tensor, nn

_ROWS = 512  # oneDNN's hint for a weight's layout. Any number of rows may follow.


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Fused attention, except in bf16 on a CPU, where its gradient is the slower one."""
    if q.device.type != "cpu" or v.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(q, k, v)
    flat = (tensor.to(v.dtype).flatten(0, 1).contiguous() for tensor in (q, k, v))
    return _Attention.apply(*flat).unflatten(0, q.shape[:2])


class _Attention(torch.autograd.Function):
    """On [images · heads, tokens, head width], with every product in bf16."""

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # Large scores cannot be rounded to 8 bits, and a product with an fp32 result is slow. So a
        # second product subtracts each row's maximum before rounding: those that count are small.
        scale = context.scale = q.shape[-1] ** -0.5
        scores = torch.bmm(q, k.mT)
        scores.copy_(scores.amax(-1, keepdim=True) * -scale).baddbmm_(q, k.mT, alpha=scale)
        weights = scores.softmax(-1)
        context.save_for_backward(q, k, v, weights)
        return torch.bmm(weights, v)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (q, k, v, weights), gradient = context.saved_tensors, gradient.contiguous()
        scores = torch._softmax_backward_data(gradient @ v.mT, weights, -1, weights.dtype)
        dq, dk = ((s @ other).mul_(context.scale) for s, other in ((scores, k), (scores.mT, q)))
        return dq, dk, weights.mT @ gradient


def can_pack(dtype: torch.dtype) -> bool:
    """fp32 gains too: torch's own products go to MKL, which is slow on AMD's processors."""
    native = {
        torch.float32: torch.cpu._is_avx2_supported(),
        torch.bfloat16: torch.cpu._is_avx512_bf16_supported(),
    }
    return torch.backends.mkldnn.is_available() and native.get(dtype, False)


def pack(block: Any) -> None:
    """Lay out a block's weights for oneDNN once, which it would otherwise do at every call."""
    block.attn.qkv, block.attn.proj = _Linear(block.attn.qkv), _Linear(block.attn.proj)
    mlp = block.mlp
    exact_gelu = (
        type(mlp) is Mlp and type(mlp.act) in (GELU, nn.GELU) and "tanh" not in repr(mlp.act)
    )
    if exact_gelu and isinstance(mlp.norm, nn.Identity):
        block.mlp = _Mlp(mlp)


class _Product:
    """x ↦ x·Wᵀ + b"""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _ROWS)
        self._bias = bias

    def __call__(self, x: Tensor, gelu: bool = False) -> Tensor:
        after: Any = ("gelu", [], "none") if gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._packed, self._bias, *after)


class _Frozen(torch.autograd.Function):
    """The weights need no gradient, so nothing is saved for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: "_Linear") -> Tensor:
        context.layer = layer
        return layer.product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.layer.transposed(gradient), None


class _Linear(nn.Module):
    def __init__(self, linear: Any) -> None:
        super().__init__()
        weight = linear.weight.data
        self.dtype, self.product = weight.dtype, _Product(weight, linear.bias)
        self.transposed = _Product(weight.T)

    def forward(self, x: Tensor) -> Tensor:
        return _Frozen.apply(x.to(self.dtype), self)


class _Mlp(nn.Module):
    def __init__(self, mlp: Mlp) -> None:
        super().__init__()
        self.fc1, self.fc2 = _Linear(mlp.fc1), _Linear(mlp.fc2)

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or self.fc1.dtype == torch.float32:  # AVX2's fused GELU is slower.
            return self.fc2(F.gelu(self.fc1(x)))
        return self.fc2(self.fc1.product(x.to(self.fc1.dtype), gelu=True))
