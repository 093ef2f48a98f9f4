"""How long a run will take on this machine, roughly, before anything is downloaded."""

import math
from functools import cache
from time import perf_counter

import torch

from hidekit.backbone.weights import BACKBONES, UNTRAINED
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data import sources
from hidekit.data.division import load_stream
from hidekit.hardware import DTYPES, choose_device, choose_precision
from hidekit.methods.sprompt import PROMPTS_PER_TEST_IMAGE
from hidekit.methods.trainer import step_cost

_SHAPES = dict.fromkeys(BACKBONES, (768, 12, 16)) | {"dinov2-small": (384, 12, 14)}
_SHAPES |= {name: (v["embed_dim"], v["depth"], v["patch_size"]) for name, v in UNTRAINED.items()}
_EFFICIENCY = 0.8  # The share of a forward pass that goes on matrix products.


def estimate_seconds(config: Config, *, trained: bool = False, features: bool = False) -> float:
    """The backbone's arithmetic at this machine's measured rate.

    With `trained` the prompts exist already, and with `features` the uninstructed features do.
    """
    (width, depth, _), tokens = shape(config), _tokens(config)
    operations = depth * tokens * width * (24 * width + 4 * tokens)
    device = choose_device(config.device)
    rate = _operations_per_second(device, choose_precision(config.precision, device))
    return _passes(config, trained, features) * operations / (_EFFICIENCY * rate)


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(1, round(seconds))} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def _passes(config: Config, trained: bool, features: bool) -> float:
    """Forward passes of one image."""
    train, test = _image_counts(config)
    plain = 0 if features or trained else train + test
    training, method = train * step_cost(config) * config.epochs, config.method
    retesting = test * (config.tasks + 1) / 2  # Every seen task, after each task.
    if config.from_scratch:
        first = 0.5 if config.first_task else 1 / config.tasks  # About its share of the images.
        training += 3.2 * train * (1 if method == "joint" else first) * (config.first_epochs or 0)
    if trained:
        return test / 2  # Another router sends some images to other prompts.
    if config.prompted:
        statistics = train if method in ("hide", "naive") else 0
        return plain + training + statistics + test * PROMPTS_PER_TEST_IMAGE
    if method in ("l2p", "dualprompt", "coda"):
        queries = train * config.epochs if config.query == "augmented" else 0
        extra = config.top_k * config.prompt_length if method == "l2p" else 0
        return plain + queries + (training + retesting) * (1 + extra / _tokens(config))
    lower_blocks = 1 if config.crop == 1 and not config.distort else 1 + config.epochs
    return {
        "apg": training + (lower_blocks * train + test + 2 * train + retesting) / 2,
        "hide+": training + 2 * train + retesting + test,
        "ranpac": training / config.tasks + train + test,
        "slca": training + train + retesting,
        "finetune": training + retesting,
        "joint": training + test,
    }.get(method, plain)


def _image_counts(config: Config) -> tuple[int, int]:
    parts = sources.parts(config.data)
    if parts[0] not in sources.SOURCES:
        stream = load_stream(config)
        return len(stream.train), len(stream.test)
    train = test = 0.0
    for source in map(sources.SOURCES.__getitem__, parts):
        limit = (config.classes_per_task or math.inf) * config.tasks / len(parts)
        classes = min(source.classes, limit)
        train += classes * min(source.train / source.classes, config.train_per_class or math.inf)
        test += classes * min(source.test / source.classes, config.test_per_class or math.inf)
    return round(train), round(test)


def _tokens(config: Config) -> int:
    return (config.image_size // shape(config)[2]) ** 2 + 1


def shape(config: Config) -> tuple[int, int, int]:
    """The backbone's width, depth and patch size."""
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
