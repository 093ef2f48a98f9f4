"""Which classes a run gets right after its last task, and which it confuses."""

import numpy as np
import pandas as pd

from hidekit.core.errors import HidekitError
from hidekit.probes.inspection import predictions
from hidekit.runs.records import Record, as_records
from hidekit.runs.run import Run


def class_accuracy(run: Run | Record) -> pd.DataFrame:
    """Each `class`, in order of arrival, with its `task`, test `images` and `accuracy` in per cent.

    It reads only the record. Where the tasks are domains, a class has a row in each.
    """
    records = as_records(run)
    if len(records) != 1:
        raise HidekitError(f"class_accuracy takes one run, not {len(records)}.")
    record = records[0]
    if not record.get("correct"):
        raise HidekitError("This record does not say which images were right; use class_confusion.")
    sizes = record["task_sizes"]
    names = record["classes"] * len(record.get("domains", [""]))
    tasks = np.repeat(range(1, len(sizes) + 1), sizes)
    rows = [
        (name, task, len(marks), 100 * marks.count("1") / len(marks))
        # The last classes are not listed if they have no test image.
        for name, task, marks in zip(names, tasks, record["correct"], strict=False)
        if marks
    ]
    return pd.DataFrame(rows, columns=["class", "task", "images", "accuracy"])


def class_confusion(run: Run) -> pd.DataFrame:
    """Counts of test images by true class (rows) and predicted class, in order of arrival."""
    images = predictions(run)
    counts = pd.crosstab(images["label"], images["predicted"])
    counts = counts.reindex(index=run.classes, columns=run.classes, fill_value=0)
    return counts.rename_axis(index="true class", columns="predicted class")
