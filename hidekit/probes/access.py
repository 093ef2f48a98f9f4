"""What probes take from a run: its model, its test images, and activations block by block."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hidekit import progress
from hidekit.backbone import modules
from hidekit.data.images import Image, stack
from hidekit.data.stream import Split
from hidekit.errors import HidekitError
from hidekit.methods.sprompt import SPrompt
from hidekit.runs.run import Run

if TYPE_CHECKING:
    from hidekit.backbone.vit import Trace

_BATCH = 10  # A traced pass holds every block's attention matrix.


def view(run: Run) -> tuple[SPrompt, Split]:
    if not isinstance(run._model, SPrompt):
        raise HidekitError(
            f"This needs one fixed prompt for each task, and {run.config.method} has none; "
            "choose from: hide, naive, sprompt, sprompt++."
        )
    return run._model, run._stream.test


def features_by_task(run: Run) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Each task's test features without a prompt and under its own, and their labels."""
    model, test = view(run)
    plain = model.bank.uninstructed(test.images)
    own = model.bank.instructed(test.images, model.prompts, test.tasks)
    masks = (test.tasks == task for task in range(len(model.prompts)))
    return [(plain[mask], own[mask], test.labels[mask]) for mask in masks]


def index_of(what: str, number: int, count: int, first: int = 1) -> int:
    """The position of a task (counted from 1) or a test image (from 0), if there is one such."""
    if number not in range(first, first + count):
        raise HidekitError(
            f"Unknown {what} {number!r}; choose from: {first} to {first + count - 1}."
        )
    return range(first, first + count).index(number)


@torch.no_grad()
def trace(model: SPrompt, images: Sequence[Image], task: int | None) -> "Trace":
    """The activations of `images` under a task's prompt, or under none."""
    from hidekit.backbone.vit import Trace

    result, bank = Trace(), model.bank
    pixels, kind = stack(images, bank.config.image_size), model.config.module
    if task is None:
        bank.backbone(pixels, trace=result)
    else:
        own = model.prompts[task][None].to(bank.device)
        modules.instructed(bank.backbone, kind, pixels, own, trace=result)
        if kind == "input":  # Laid out as a prefix is: first among the keys, and no query.
            length = model.config.prompt_length
            result.attention = [w[:, :, :-length].roll(length, 3) for w in result.attention]
    progress.advance("probing", len(images))
    return result


def traces(
    run: Run, per_task: int, pick: Callable[["Trace"], list[Tensor]], prompted: Sequence[bool]
) -> list[list[list[Tensor]]]:
    """For each task and each of `prompted`, what `pick` takes from each block.

    It uses at most `per_task` of the task's test images, evenly spaced over its classes.
    """
    if per_task < 1:
        raise HidekitError(f"images_per_task must be above 0, not {per_task}.")
    model, test = view(run)

    def collect(images: list[Image], task: int | None) -> list[Tensor]:
        batches = [images[start : start + _BATCH] for start in range(0, len(images), _BATCH)]
        picked = [pick(trace(model, batch, task)) for batch in batches]
        return [torch.cat(block).cpu() for block in zip(*picked, strict=True)]

    results = []
    with progress.job(len(prompted) * int(test.tasks.bincount().clamp(max=per_task).sum())):
        for task in range(len(model.prompts)):
            images = test.select(test.tasks == task).images
            count = min(per_task, len(images))
            chosen = [images[row * len(images) // count] for row in range(count)]
            results.append([collect(chosen, task if own else None) for own in prompted])
    return results
