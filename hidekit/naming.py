"""Naming a user's method by its code, so that changed code never finds a stored run."""

import dis
import hashlib
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from hidekit.errors import HidekitError

DEFINED: list[type] = []  # Every subclass of `hidekit.Method`, oldest first.
_ADDED = re.compile("__|_abc")  # What Python itself puts in a class.
_INSTALLED = (sysconfig.get_path("stdlib"), str(Path(__file__).parent))


def is_own(method: object) -> bool:
    return isinstance(method, str) and bool(re.fullmatch(r"\w+@[0-9a-f]{8}", method))


def name_of(method: type) -> str:
    """`Name@hash`. The hash covers the class, and the user's functions and values that it reads."""
    if method not in DEFINED:
        raise HidekitError(f"{method.__name__} must be a subclass of hidekit.Method.")
    content = hashlib.sha256()
    for part in _parts(method, {}):
        content.update(part if isinstance(part, bytes) else f"{part}\0".encode())
    return f"{method.__name__}@{content.hexdigest()[:8]}"


def class_of(name: str, *, or_newer: bool = False) -> type:
    """The class of that name. To predict, a changed one may stand in, with a warning."""
    short = name.partition("@")[0]
    namesakes = [method for method in reversed(DEFINED) if method.__name__ == short]
    if not namesakes:
        raise HidekitError(f"This run is of your own method {short}; define it in Python first.")
    if found := next((method for method in namesakes if name_of(method) == name), None):
        return found
    if not or_newer:
        raise HidekitError(f"The code of {short} has changed; give the class itself as method.")
    warnings.warn(f"The code of {short} has changed since this run.", stacklevel=2)
    return namesakes[0]


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    """All that determines `value`, and nothing of the cell, line or address that it has."""
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        yield repr(value)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{list(value.shape)}"
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(list(_parts(item, dict(seen)))) for item in value)
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type | FunctionType) and not _is_users(value.__module__):
        yield f"{value.__module__}.{value.__qualname__}"
    elif id(value) in seen:
        yield "the one above"
    else:
        yield type(value).__name__
        for part in _contents(value):
            yield from _parts(part, seen | {id(value): value})
        yield "end"


def _contents(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, type):
        own = sorted(vars(value).items())
        return [*value.__bases__, *((k, v) for k, v in own if callable(v) or not _ADDED.match(k))]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = list(_reads(value.__code__, value.__globals__))
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, read]
    for wrapped in ("fget", "func", "__wrapped__"):  # Properties, partials and decorators.
        if inner := getattr(value, wrapped, None):
            return [inner, getattr(value, "args", None), getattr(value, "keywords", None)]
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:  # An open file or a lock determines nothing.
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _reads(code: CodeType, space: dict[str, Any]) -> Iterator[Any]:
    """The globals that `code` reads, and what it reads in those that are the user's modules."""
    value = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield (value := space.get(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            yield (value := vars(value).get(step.argval) if _is_users(value.__name__) else None)
        elif step.opname != "EXTENDED_ARG":
            value = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reads(constant, space)


def _is_users(module: str) -> bool:
    """Whether it is a notebook or a file of the user's, and not an installed library."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or module == "__main__":
        return module not in sys.builtin_module_names and not module.startswith("torch")
    return not file.startswith(_INSTALLED) and "-packages" not in file
