"""A stand-in for CUDA. It computes on the CPU, refuses mixed devices, and counts what crosses.

A tensor is on the device if its storage is marked, so views and parameters follow by themselves.
"""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU, T = torch.device("cuda"), torch.device("cpu"), torch.Tensor
READS = {T.item, T.tolist, T.__bool__, T.__int__, T.__float__, T.__index__, T.nonzero, T.unique}
ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False}
UNCHECKED = {torch._has_compatible_shallow_copy_type, torch._C._nn._parse_to}


def on_device(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_device", False)


def mark(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().on_device = True
    return result


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, T)]


class Generator(torch._C.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.on_device = torch.device(device).type == "cuda"
        return made

    def __init__(self, device="cpu"):
        pass


class StandIn(TorchFunctionMode):
    """`counts` has the `uploads` and their `bytes`, the `downloads`, and the host's `waits`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, given = dict(kwargs or {}), tensors_in((args, kwargs))
        there = [tensor for tensor in given if on_device(tensor)]
        name = getattr(getattr(func, "__self__", None), "__name__", None)
        if func in UNCHECKED or func.__name__ == "__set__":
            return func(*args, **kwargs)
        if func.__name__ == "__get__" and name in ANSWERS and there:
            return ANSWERS[name]
        if func is T.pin_memory:
            return args[0]
        if func in (T.to, T.cpu):
            return self._move(args[0], *args[1:] if func is T.to else [CPU], **kwargs)
        if there and func in (T.numpy, T.__array__):
            raise TypeError("can't convert a tensor on the device to numpy")
        wanted = bool(there)
        if kwargs.get("device") is not None:
            wanted = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if wanted else kwargs["device"]
            self.counts["waits"] += wanted and func in (torch.tensor, torch.as_tensor)
        if (random := kwargs.get("generator")) and getattr(random, "on_device", False) != wanted:
            raise RuntimeError(f"{func.__name__} was given a generator of the other device")
        if there:
            self._check(func, args, [t for t in given if t.ndim and not on_device(t)], there)
        result = func(*args, **kwargs)
        return mark(result) if wanted and func is not T.copy_ else result

    def _check(self, func, args, here, there):
        indexing = func in (T.__getitem__, T.__setitem__) and on_device(args[0])
        if indexing:  # Indices may come from the host, but only by a blocking copy.
            indices = tensors_in(args[1])
            self.counts["waits"] += any(not on_device(i) or i.dtype == torch.bool for i in indices)
            here = [tensor for tensor in here if not any(tensor is index for index in indices)]
        if here and not (
            func is T.copy_ or (indexing and isinstance(args[1], tuple) and not indices)
        ):
            raise RuntimeError(f"{func.__name__} was given tensors on both the CPU and the device")
        self.counts["waits"] += func in READS or bool(here)

    def _move(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], T):
            args = CUDA if on_device(args[0]) else CPU, args[0].dtype
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        was = on_device(tensor)
        wanted = was if device is None else device.type == "cuda"
        if wanted != was:
            self.counts["uploads" if wanted else "downloads"] += 1
            self.counts["bytes"] += tensor.nbytes * wanted
            self.counts["waits"] += not (wanted and non_blocking)
        result = tensor.to(dtype=dtype or tensor.dtype, copy=copy or wanted != was)
        return mark(result) if wanted else result


def install(monkeypatch):
    """Make hidekit choose it, unless a run asks for the CPU."""
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, indices):
        own = lists[0][0].device
        return {(own, dtype): rows for (_, dtype), rows in group(lists, indices).items()}

    monkeypatch.setattr(torch._C, "_group_tensors_by_device_and_dtype", grouped)
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "stand-in")
    for module in ("backbone.bank", "runs.shelf", "runs.check"):
        choose = lambda name: CPU if name == "cpu" else CUDA  # noqa: E731
        monkeypatch.setattr(f"hidekit.{module}.choose_device", choose)
    monkeypatch.setattr("hidekit.runs.shelf._operations_per_second", lambda *_: 1e14)
    for module in ("base", "training"):  # A mode holds in one thread only.
        monkeypatch.setattr(f"hidekit.widgets.{module}.in_background", lambda: False)
    return StandIn()
