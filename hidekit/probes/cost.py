"""What a task's module costs to train."""

from dataclasses import replace
from time import perf_counter

import numpy as np
import pandas as pd
import torch

from hidekit.core import progress
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.probes.access import probe, view
from hidekit.runs.run import Run

_REPEATS = 9


@probe
@torch.enable_grad()
def module_cost(run: Run) -> pd.Series:
    """The `parameters` that a task trains beside its head, and one training step's `milliseconds`.

    The step is timed now, on this machine, as the fastest of several. A record's own seconds
    depend on what the bank already held.
    """
    model, _ = view(run, TaskPrompts)
    task, size, ends = run._stream.task(0), run.config.batch_size, []
    batch = replace(task, images=task.images[:size], labels=task.labels[:size])
    learner = type(model)(run.config.replace(epochs=_REPEATS), model.bank, {}, model.task_sizes[:1])
    with progress.listening(lambda *_: ends.append(perf_counter())), progress.job(0):
        learned = learner.wtp(batch)  # Each epoch is a step, and ends by waiting for the device.
    return pd.Series({"parameters": learned.own.numel(), "milliseconds": 1e3 * np.diff(ends).min()})
