"""One progress bar for a whole job, which inner loops advance without being handed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

Listener = Callable[[str, float], None]
"""Receives the stage and the share of the job that is done. It may raise to cancel the job."""

_STEPS = 10_000
_BAR: dict[str, Any] = {
    "bar_format": "{desc}: {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} left",
    "smoothing": 0,
    "miniters": 0,
    "mininterval": 0.5,
    "delay": 1,  # Quick work shows nothing.
    "leave": False,
}
_advance: ContextVar[Callable[[str, float], None] | None] = ContextVar("advance", default=None)
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's progress to `listener` in place of a bar."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def job(total: float) -> Iterator[None]:
    """Track about `total` forward passes of one image. A job inside a job joins the outer one."""
    if _advance.get() is not None:
        yield
        return
    listener, done = _listener.get(), 0.0
    with tqdm(total=_STEPS, disable=listener is not None, **_BAR) as bar:

        def step(stage: str, work: float) -> None:
            nonlocal done
            done += work
            share = min(done / max(total, 1), 1)
            if listener is not None:
                listener(stage, share)
            else:
                bar.set_description_str(stage, refresh=False)
                bar.update(int(_STEPS * share) - bar.n)

        token = _advance.set(step)
        try:
            yield
            bar.update(_STEPS - bar.n)  # A notebook would keep an unfinished bar, in red.
        finally:
            _advance.reset(token)


def advance(stage: str, work: float) -> None:
    """Report `work` forward passes' worth of progress to the current job, if there is one."""
    if (step := _advance.get()) is not None:
        step(stage, work)
