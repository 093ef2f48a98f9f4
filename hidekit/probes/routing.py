"""How well the task is identified."""

from collections.abc import Sized
from typing import Any

import numpy as np
import pandas as pd

from hidekit.core.errors import HidekitError
from hidekit.probes.arrays import as_array, check_same_length
from hidekit.runs.run import Run


def task_identity(source: Run | Any, inferred: Any = None) -> pd.DataFrame:
    """Task-identity accuracy, in per cent, after each task.

    Give a run; or one stage's true tasks and its `inferred` ones; or a list of each for all stages.
    """
    if isinstance(source, Run):
        curve = source.record["task_accuracy_curve"]
    else:
        if not all(isinstance(a, Sized) and len(a) for a in (source, inferred)):
            raise HidekitError("Give a run, or each image's true task and its inferred one.")
        if as_array(next(iter(source))).ndim == 0:
            source, inferred = [source], [inferred]
        if len(source) != len(inferred):
            raise HidekitError("Give a run, or true and inferred tasks for equally many stages.")
        tables = [task_confusion(*stage).to_numpy() for stage in zip(source, inferred, strict=True)]
        curve = [100 * table.trace() / table.sum() for table in tables]
    return pd.DataFrame({"after_task": range(1, len(curve) + 1), "task_accuracy": curve})


def task_confusion(source: Run | Any, inferred: Any = None) -> pd.DataFrame:
    """Counts of images by true task (rows) and inferred task (columns).

    Give a run, for its last stage; or each image's true task and its `inferred` one.
    """
    if isinstance(source, Run):
        counts = np.array(source.record["task_confusion"])
        names = np.arange(1, len(counts) + 1)
    else:
        true, inferred = as_array(source), as_array(inferred)
        if true.ndim != 1 or inferred.ndim != 1 or not len(true):
            raise HidekitError("Give a run, or one true and one inferred task for each image.")
        check_same_length(true=true, inferred=inferred)
        names, codes = np.unique(np.concatenate([true, inferred]), return_inverse=True)
        counts = np.zeros((len(names), len(names)), dtype=int)
        np.add.at(counts, tuple(codes.reshape(2, -1)), 1)
    return pd.DataFrame(counts, pd.Index(names, name="true"), pd.Index(names, name="inferred"))
