"""Choice of device and precision, copies to the device, and seeded random streams."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.files import digest

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str = "auto") -> torch.device:
    """CUDA, else MPS, else the CPU; or the named device, if this machine has it."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    available = [device for device, found in present.items() if found] + ["cpu"]
    if name != "auto" and name not in available:
        raise HidekitError(f"This machine has no {name}; choose from: {', '.join(available)}.")
    return torch.device(available[0] if name == "auto" else name)


def choose_precision(name: str, device: torch.device) -> str:
    """Resolve `auto` to half precision only where it is native: emulated, it is slower."""
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "fp32"


@contextmanager
def float32_by_default() -> Iterator[None]:
    """Set aside a default type that the caller's other code has chosen."""
    if (chosen := torch.get_default_dtype()) == torch.float32:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(chosen)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting, but only to CUDA: MPS may read a temporary after it is freed."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def generator(*purpose: object) -> torch.Generator:
    """A CPU generator seeded by its purpose, such as `(seed, "prompt", task)`.

    No draw depends on an earlier stage's draws, so a resumed run continues exactly.
    """
    return torch.Generator().manual_seed(int(digest(*purpose)[:15], 16))


def on_device(random: torch.Generator, device: torch.device) -> torch.Generator:
    """For draws too large to be copied from the CPU: a generator that `random` seeds."""
    if device.type == "cpu":
        return random
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=random)))
