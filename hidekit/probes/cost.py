"""What a task's module costs to train."""

from time import perf_counter

import pandas as pd

from hidekit.data.images import stack
from hidekit.hardware import generator
from hidekit.methods.trainer import Batch
from hidekit.methods.wtp import WithinTask
from hidekit.probes.access import view
from hidekit.runs.run import Run

_REPEATS = 8


def module_cost(run: Run) -> pd.Series:
    """The `parameters` that a task trains beside its head, and one training step's `milliseconds`.

    The step is timed now, on this machine, as the fastest of several. A record's own seconds
    depend on what the bank already held.
    """
    model, config, task = view(run)[0], run.config, run._stream.task(0)
    bank, learner = model.bank, WithinTask(config, model.bank, len(task.classes), [])
    pixels = stack(task.images[: config.batch_size], config.image_size).to(bank.device)
    labels = task.labels[: len(pixels)].to(bank.device)
    tokens = bank.backbone.draw_tokens(len(pixels), config.keep_patches, generator("cost"))
    seconds = []
    for _ in range(_REPEATS):
        started = perf_counter()
        learner.optimiser.step(learner.loss(Batch(pixels, labels, labels, tokens)))
        learner.own.sum().item()  # Reading a value waits for the device.
        seconds.append(perf_counter() - started)
    return pd.Series({"parameters": learner.own.numel(), "milliseconds": 1000 * min(seconds)})
