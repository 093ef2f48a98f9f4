"""Scoring predictions, and the record that sums up a run."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import PurePath

import torch

from hidekit import metrics
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.stream import Split, Stream
from hidekit.methods.base import Prediction
from hidekit.runs.store import FORMAT, Record, with_stage_accuracy


def score(prediction: Prediction, seen: Split) -> Record:
    """One row of the accuracy matrix, in per cent, and how the tasks were identified."""
    tasks = int(seen.tasks.max()) + 1
    labels = seen.labels % prediction.logits.shape[1]  # Domains repeat the same classes.
    right = (prediction.logits.argmax(1) == labels).double()
    counts = torch.bincount(seen.tasks * tasks + prediction.tasks, minlength=tasks**2)
    confusion = counts.view(tasks, tasks)  # [true, inferred]
    accuracy = 100 * seen.tasks.bincount(right) / seen.tasks.bincount()
    return {
        "accuracy": accuracy[int(seen.tasks.min()) :].tolist(),  # A continued run lacks the first.
        "task_accuracy": 100 * int(confusion.trace()) / len(seen),
        "task_confusion": confusion.tolist(),
    }


def results(history: list[Record]) -> Record:
    """The metrics of the scores after each task."""
    accuracy = [stage["accuracy"] for stage in history]
    record = {
        "faa": metrics.faa(accuracy),
        "caa": metrics.caa(accuracy),
        "ffm": metrics.ffm(accuracy),
        "new_task_accuracy": metrics.new_task_accuracy(accuracy),
        "task_accuracy": history[-1]["task_accuracy"],
        "accuracy": accuracy,
        "task_accuracy_curve": [stage["task_accuracy"] for stage in history],
        "task_confusion": history[-1]["task_confusion"],
    }
    return with_stage_accuracy(record)


def describe(records: Sequence[Record]) -> str:
    """What a figure must state: the scale, data, backbone and number of seeds."""

    def each(template: str) -> str:
        configs = (record["config"] for record in records)
        short = (c | {key: PurePath(c[key]).name for key in ("data", "backbone")} for c in configs)
        return ", ".join(dict.fromkeys(template.format(**config) for config in short))

    places: dict[tuple[str, ...], set[int]] = {}
    for config in (record["config"] for record in records):
        place = config["method"], config["data"], config["backbone"]
        places.setdefault(place, set()).add(config["seed"])
    fewest, seeds = (pick(map(len, places.values()), default=0) for pick in (min, max))
    split = " (validation images)" if each("{split}") == "validation" else ""
    methods = {record["config"]["method"] for record in records}
    cut = {len(r["classes"]) for r in records if r["config"].get("classes_per_task")}
    classes = f", cut to {' or '.join(map(str, sorted(cut)))} classes" if cut else ""
    if any(record["config"].get("continues") for record in records):
        classes += ", added to an earlier run and scored alone"
    scenarios = {record["config"].get("scenario", "class") for record in records}
    if len(scenarios) == 1 and scenarios != {"class"}:
        classes += f", {scenarios.pop()}-incremental"
    fast = [record["config"].get("recipe") == "fast" for record in records]
    recipe = (" (fast recipe)" if all(fast) else " (partly fast recipe)") if any(fast) else ""
    parts = [
        (each("{method}") if len(methods) <= 4 else f"{len(methods)} methods") + recipe,
        each("{scale}") + " scale",
        each("{data}") + classes + split,
        each("{backbone} at {image_size} px"),
        f"{fewest} to " * (fewest < seeds) + (f"{seeds} seeds" if seeds > 1 else "1 seed"),
    ]
    return " · ".join(parts)


def make_record(
    name: str, config: Config, stream: Stream, bank: Bank, history: list[Record]
) -> Record:
    seconds = {part: [stage[part] for stage in history] for part in ("learn", "evaluate")}
    cuda = bank.device.type == "cuda"
    return {
        "format": FORMAT,
        "id": name,
        "config": asdict(config),
        **results(history),
        "classes": list(dict.fromkeys(stream.classes)),
        **({"domains": stream.domains} if stream.domains else {}),
        "task_sizes": stream.task_sizes,
        "n_train": len(stream.train),
        "n_test": len(stream.test),
        "probes": {},
        "seconds": {"total": round(sum(map(sum, seconds.values())), 2), **seconds},
        "device": torch.cuda.get_device_name() if cuda else bank.device.type,
        "threads": torch.get_num_threads(),
        "precision": bank.precision,
        "sha256": {
            "weights": bank.weights.sha256,
            "train": stream.train.digest,
            "test": stream.test.digest,
        },
        "versions": {"python": platform.python_version()}
        | {package: version(package) for package in ("hidekit", "torch", "timm")},
    }
