"""The one exception that hidekit raises for a cause that the user can act on."""

from collections.abc import Iterable


class HidekitError(Exception):
    """Bad input or a failed run. The message is one line that names the cause."""


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Raise, listing the valid choices, unless `value` is one of them."""
    valid = list(choices)
    if value not in valid:
        raise HidekitError(f"Unknown {what} {value!r}; choose from: {', '.join(map(str, valid))}.")


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a one-line message, with a count in place of a long tail."""
    items = [str(name) for name in names]
    tail = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + tail
