"""Time and peak memory of a job, in a process of its own."""

import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch


class Cost(NamedTuple):
    seconds: float
    gigabytes: float  # The GPU's peak where one is used, and otherwise the process's.


def timed(job: Callable[[], Any], repeats: int = 0) -> float:
    """One call's seconds or, with `repeats`, their median after one more call."""
    times = []
    for _ in range(repeats + 1):
        started = perf_counter()
        job()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        times.append(perf_counter() - started)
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


def settings_of(pairs: list[str]) -> dict[str, str]:
    return dict(pair.split("=", 1) for pair in pairs)
