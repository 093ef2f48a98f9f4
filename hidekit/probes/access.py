"""What probes take from a run: its model, its test images, and activations block by block."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import pandas as pd
import torch
from torch import Tensor

from hidekit.backbone.bank import Live
from hidekit.backbone.vit import Trace, tracing
from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import float32_by_default
from hidekit.data.images import Image
from hidekit.data.stream import Split
from hidekit.methods import methods_with
from hidekit.methods.base import Method
from hidekit.methods.hide.prompts import TaskPrompts
from hidekit.runs.run import Run

Probe = TypeVar("Probe", bound=Callable[..., Any])
_BATCH = 10  # A traced pass holds every block's attention matrix.


def probe(function: Probe) -> Probe:
    """Lets a record answer for its run, if a study stored this probe with these arguments."""
    signature = inspect.signature(function)

    def key(*given: Any, **named: Any) -> str:
        _, *arguments = signature.bind(None, *given, **named).arguments.items()
        changed = [
            f"{k}={v!r}" for k, v in arguments if repr(v) != repr(signature.parameters[k].default)
        ]
        return f"{function.__name__}({', '.join(changed)})"

    @wraps(function)
    @float32_by_default()
    def answer(run: Any, *given: Any, **named: Any) -> Any:
        if not isinstance(run, Run) or (kept := run._stored_probe(key(*given, **named))) is None:
            return function(run, *given, **named)
        table = isinstance(next(iter(kept.values())), list)
        return pd.DataFrame(kept) if table else pd.Series(kept, dtype=float)

    vars(answer)["key"] = key
    return cast(Probe, answer)


def view(run: Run, kind: type | tuple[type, ...] = Method) -> tuple[Any, Split]:
    """The model and the test images of a run whose method is of this class."""
    if not isinstance(run, Run):
        raise HidekitError(f"This needs a run, not {type(run).__name__}.")
    if not issubclass(run.config.method_class, kind):
        raise HidekitError(
            f"This needs a run of {' or '.join(methods_with(kind))}, not of {run.config.method}."
        )
    return run._model, run._stream.test


@torch.no_grad()
def features_by_task(run: Run) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each task's frozen test features, those under its own prompt or the model, and the labels."""
    model, test = view(run)
    plain = model._bank.uninstructed(test.images)
    instructed = model.features_in_tasks(test.images, test.tasks).cpu()
    masks = (test.tasks == task for task in range(len(model.task_sizes)))
    return [(plain[mask], instructed[mask], test.labels[mask]) for mask in masks]


def index_of(what: str, number: int, count: int, first: int = 1) -> int:
    """The position of a task (counted from 1) or a test image (from 0), if there is one such."""
    if number not in range(first, first + count):
        raise HidekitError(
            f"Unknown {what} {number!r}; choose from: {first} to {first + count - 1}."
        )
    return range(first, first + count).index(number)


def check_class_token(model: Method) -> None:
    if not model._bank.backbone.vit.has_class_token:
        raise HidekitError(f"This follows the class token, and {model.config.backbone} has none.")


def live(model: Method) -> Method:
    """The same model, which runs the backbone whatever the bank holds."""
    bank = Live(model._bank, model._bank.backbone)
    return type(model)(model.config, bank, model.kept, model.task_sizes)


@torch.no_grad()
def trace(model: Method, images: Sequence[Image], task: int | None) -> Trace:
    """The activations of `images` in a `live` model as if of `task`, or in the frozen backbone."""
    with progress.setting(tracing, Trace()) as result:
        if task is None:
            model._bank.uninstructed(images)
        else:
            model.features_in_tasks(images, torch.full([len(images)], task))
    if task is not None and isinstance(model, TaskPrompts) and model.config.module == "input":
        length = model.config.prompt_length  # Laid out as a prefix is: first, and with no query.
        result.attention = {
            b: w[:, :, :-length].roll(length, 3) for b, w in result.attention.items()
        }
    progress.advance("probing", len(images))
    return result


def traces(
    run: Run, per_task: int, pick: Callable[[Trace], list[Tensor]], prompted: Sequence[bool]
) -> list[list[list[Tensor]]]:
    """For each task and each of `prompted`, what `pick` takes from each block.

    It uses at most `per_task` of the task's test images, evenly spaced over its classes.
    """
    if per_task < 1:
        raise HidekitError(f"images_per_task must be above 0, not {per_task}.")
    model, test = view(run)
    model = live(model)

    def collect(images: list[Image], task: int | None) -> list[Tensor]:
        batches = [images[start : start + _BATCH] for start in range(0, len(images), _BATCH)]
        picked = [pick(trace(model, batch, task)) for batch in batches]
        return [torch.cat(block).cpu() for block in zip(*picked, strict=True)]

    results = []
    with progress.job(len(prompted) * int(test.tasks.bincount().clamp(max=per_task).sum())):
        for task in range(len(model.task_sizes)):
            images = test.select(test.tasks == task).images
            count = min(per_task, len(images))
            chosen = [images[row * len(images) // count] for row in range(count)]
            results.append([collect(chosen, task if wanted else None) for wanted in prompted])
    return results
