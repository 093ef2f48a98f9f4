"""Compare a whole run's FAA in bf16 and in fp32.

A CPU without native bf16 is very slow at it. There, `--emulate` computes each matrix product of
bf16 operands in fp32 and rounds the result to bf16, as native hardware does. That gives bf16's
accuracy and says nothing of its speed.
"""

import argparse
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

import hidekit
from hidekit.files import runs_folder

_PRODUCTS = {"mm", "addmm", "bmm", "convolution"}
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class EmulatedBf16(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        heavy = name in _PRODUCTS or name.startswith(_ATTENTION)
        if not heavy or not tree_any_only(torch.Tensor, lambda t: t.dtype == torch.bfloat16, args):
            return func(*args, **kwargs or {})
        result = func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        if name == _ATTENTION:  # Its second result, the log-sum-exp, is always fp32.
            return result[0].bfloat16(), result[1]
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", default="laptop")
    parser.add_argument("--emulate", action="store_true")
    arguments = parser.parse_args()
    fp32 = hidekit.run(arguments.scale, precision="fp32")
    out = runs_folder() / "emulated" if arguments.emulate else None
    with EmulatedBf16() if arguments.emulate else nullcontext():
        bf16 = hidekit.run(arguments.scale, precision="bf16", out=out)
    print(f"FAA: {fp32.faa:.2f} in fp32, {bf16.faa:.2f} in bf16 ({bf16.faa - fp32.faa:+.2f})")
