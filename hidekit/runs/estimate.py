"""How long a run will take on this machine, roughly, before anything is downloaded."""

from functools import cache
from time import perf_counter

import torch

from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.stream import load_stream
from hidekit.hardware import DTYPES, choose_device, choose_precision
from hidekit.methods.hide import PROMPTS_PER_TEST_IMAGE
from hidekit.methods.trainer import step_cost

_SHAPES = {  # Width, depth and patch size.
    "dinov2-small": (384, 12, 14),
    "sup-21k": (768, 12, 16),
    "sup-21k-1k": (768, 12, 16),
}
_EFFICIENCY = 0.8  # The share of a forward pass that goes on matrix products.


def estimate_seconds(config: Config, *, trained: bool = False, features: bool = False) -> float:
    """The backbone's arithmetic at this machine's measured rate.

    With `trained` the prompts exist already, and with `features` the uninstructed features do.
    """
    train, test = _image_counts(config)
    passes: float = 0 if features or trained else train + test
    if config.prompted and trained:
        passes += test / 2  # Another router sends some images to other prompts.
    elif config.prompted:
        passes += train * (step_cost(config) * config.epochs + 1) + test * PROMPTS_PER_TEST_IMAGE
    width, depth, patch = _shape(config)
    tokens = (config.image_size // patch) ** 2 + 1
    operations = depth * tokens * width * (24 * width + 4 * tokens)
    device = choose_device(config.device)
    rate = _operations_per_second(device, choose_precision(config.precision, device))
    return passes * operations / (_EFFICIENCY * rate)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(1, round(seconds))} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def _image_counts(config: Config) -> tuple[int, int]:
    if config.data == "cifar100":
        train, test = config.train_per_class or 500, config.test_per_class or 100
        return 100 * min(train, 500), 100 * min(test, 100)
    stream = load_stream(config)
    return len(stream.train), len(stream.test)


def _shape(config: Config) -> tuple[int, int, int]:
    if config.backbone in _SHAPES:
        return _SHAPES[config.backbone]
    backbone = Bank(config).backbone
    return backbone.width, backbone.depth, backbone.vit.patch_embed.patch_size[0]


@cache
def _operations_per_second(device: torch.device, precision: str) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=DTYPES[precision])
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.4:  # Idle cores need a moment to reach full speed.
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()  # Reading a value waits for the device.
        times.append(perf_counter() - started)
    return 2 * size**3 / min(times)
