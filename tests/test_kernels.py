import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_vit

from hidekit.backbone import kernels
from hidekit.backbone.vit import Backbone


def error(ours, theirs):
    return float((ours.detach() - theirs.detach()).norm() / theirs.detach().norm())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_packed_weights_give_the_features_and_gradients_of_plain_ones(dtype, tolerance):
    if not kernels.can_pack(dtype):
        pytest.skip(f"this CPU has no packed products in {dtype}")
    plain, packed = (Backbone(tiny_vit(), ((0.5,) * 3, (0.5,) * 3), dtype) for _ in range(2))
    packed.pack()
    pixels, prefix = 255 * torch.rand(4, 3, 16, 16), torch.randn(1, 2, 2, 3, 32).requires_grad_()
    ours, theirs = packed(pixels, prefix), plain(pixels, prefix)
    assert error(ours, theirs) < tolerance
    assert error(packed(pixels), plain(pixels)) < tolerance  # GELU is fused here.
    gradients = (torch.autograd.grad(f[:, 0].sum(), prefix)[0] for f in (ours, theirs))
    assert error(*gradients) < tolerance


@pytest.mark.parametrize("offset", [0, 3])
def test_bf16_attention_and_its_gradients_match_float64_even_with_large_scores(offset):
    torch.manual_seed(0)
    q, k, v, weight = torch.randn(4, 3, 2, 40, 64).bfloat16()
    q, k = q[:, :, :37] + offset, k + offset  # With it, scores near 72 would round to halves.
    results = []
    for attend, dtype in [
        (kernels.attend, q.dtype),
        (F.scaled_dot_product_attention, torch.double),
    ]:
        inputs = [tensor.to(dtype).clone().requires_grad_() for tensor in (q, k, v)]
        output = attend(*inputs)
        results.append([output, *torch.autograd.grad(output, inputs, weight[:, :, :37].to(dtype))])
    assert max(map(error, *results)) < 0.02
