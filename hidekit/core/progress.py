"""One progress bar for a whole job, which inner loops advance without being handed it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO

from tqdm import tqdm

from hidekit.core.errors import HidekitError

Listener = Callable[[str, float], None]
"""Receives the stage and the share of the job that is done. It may raise to cancel the job."""

Callback = Callable[[dict[str, Any]], object]
"""A user's function, which receives each epoch's losses and each task's metrics."""

_STEPS = 10_000
_BAR: dict[str, Any] = {  # Text, also in a notebook, where a widget would not outlive its kernel.
    "bar_format": "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed} elapsed, {remaining} left",
    "smoothing": 0,
    "miniters": 0,
    "mininterval": 0.5,
    "delay": 1,  # Quick work shows nothing.
    "leave": False,
}


@dataclass
class Meter:
    """Work is counted in forward passes of one image."""

    total: float
    report: Listener
    done: float = 0


_meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)
callback: ContextVar[Callback | None] = ContextVar("callback", default=None)
running: ContextVar[str] = ContextVar("running", default="")  # The id of the run that is training.


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def listening(to: Listener) -> Any:
    """Send this thread's progress `to` a listener in place of a bar."""
    return setting(listener, to)


@contextmanager
def job(total: float) -> Iterator[Meter]:
    """Track about `total` passes. A job inside a job joins the outer one."""
    if outer := _meter.get():
        yield outer
        return
    with tqdm(total=_STEPS, disable=bool(listener.get()), file=_stream(), **_BAR) as bar:

        def draw(stage: str, share: float) -> None:
            bar.set_description_str(stage, refresh=False)
            bar.update(int(_STEPS * share) - bar.n)

        with setting(_meter, Meter(total, listener.get() or draw)) as meter:
            yield meter


def advance(stage: str, work: float) -> None:
    """Report `work` passes' worth of progress to the current job, if there is one."""
    if meter := _meter.get():
        meter.done += work
        meter.report(stage, min(meter.done / max(meter.total, 1), 1))


def calling(function: Callback | None) -> Any:
    """Give `function` the losses and metrics of the runs that this thread trains."""
    if function is not None and not callable(function):
        raise HidekitError(f"callback must be a function of one dict, not {function!r}.")
    return setting(callback, function)


def publish(values: dict[str, Any]) -> None:
    """Give `values` of the current run to the user's callback, if there is one."""
    if receive := callback.get():
        receive({"run": running.get()} | values)


def say(sentence: str) -> None:
    """Tell the user what is about to take a while."""
    if tell := listener.get():
        tell(sentence, 0)
    else:
        print(sentence, file=_stream(), flush=True)


def _stream() -> TextIO:
    """A notebook shows standard error in red."""
    return sys.stdout if type(sys.stdout).__module__.startswith("ipykernel") else sys.stderr
