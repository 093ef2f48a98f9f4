"""The exception that hidekit raises for a cause that the user can act on."""

from collections.abc import Iterable
from typing import Any


class HidekitError(Exception):
    """Bad input or a failed run. The message is one line that names the cause."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"HidekitError: {self}"]


class Absent(HidekitError):
    """Data or weights are not on this machine, and were not downloaded."""


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Raise, listing the valid choices, unless `value` is one of them."""
    valid = list(choices)
    if value not in valid:
        raise HidekitError(f"Unknown {what} {value!r}; choose from: {listing(valid, 120)}.")


def check_frame(what: str, frame: Any, *columns: str, rows: bool = True) -> None:
    """Raise unless `frame` is a data frame with rows and with these `columns`."""
    expected = f"Expected the data frame that {what} gives"
    if not hasattr(frame, "columns"):
        raise HidekitError(f"{expected}, not a {type(frame).__name__}.")
    if not set(columns) <= set(frame.columns) or (rows and frame.empty):
        raise HidekitError(f"{expected}, not one with {listing(frame.columns)}.")


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a one-line message, with a count in place of a long tail."""
    items = [str(name) for name in names]
    tail = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + tail
