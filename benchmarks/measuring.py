"""What the benchmarks share: time and peak memory of a job, and a stand-in for the backbone."""

import json
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import timm
import torch
from safetensors.torch import save_file


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # The GPU's peak where one is used, and otherwise the process's.


def timed(job: Callable[[], Any], repeats: int = 0, clock: Callable = perf_counter) -> float:
    """One call's seconds or, with `repeats`, their median after one more call."""
    times = []
    for _ in range(repeats + 1):
        started = clock()
        job()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(clock() - started)
    return median(times[bool(repeats) :])


def measure(job: Callable[..., float], *arguments: Any) -> Cost:
    """`job` returns the seconds that count, so imports are left out."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_with_memory, job, *arguments).result()


def _with_memory(job: Callable[..., float], *arguments: Any) -> Cost:
    seconds = job(*arguments)
    if torch.cuda.is_initialized():
        return Cost(seconds, torch.cuda.max_memory_reserved() / 1e9)
    unit = 1 if sys.platform == "darwin" else 1024
    return Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9)


def write_backbone(folder: Path, **shape: float) -> dict:
    """A random ViT with one patch, and the settings that select it."""
    shape, name = shape | {"patch_size": 4}, "vit_base_patch16_224"
    vit = timm.create_model(name, img_size=4, num_classes=0, **shape)
    save_file(vit.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "model_args": shape}))
    return {"backbone": folder, "image_size": 4}


def settings_of(pairs: list[str]) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in pairs)
