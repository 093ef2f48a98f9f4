"""Naming a user's method by its code, so that changed code never finds a stored run.

The one rule: a name covers the source of the class and all of the user's that it can reach. A
module of the user's counts as a whole.
"""

import ast
import dis
import hashlib
import inspect
import linecache
import re
import sys
import sysconfig
import textwrap
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from hidekit.core.errors import HidekitError

DEFINED: list[type] = []  # Every subclass of `hidekit.Method` outside hidekit, oldest first.
_NAMED: dict[str, type] = {}
_INSTALLED = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1] / '_'}"[:-1])


def is_users(method: object) -> bool:
    return isinstance(method, str) and bool(re.fullmatch(r"\w+@[0-9a-f]{8}", method))


def name_of(method: type) -> str:
    """`Name@hash`."""
    content = hashlib.sha256()
    for part in _parts(method, {}):
        content.update(part if isinstance(part, bytes) else f"{part}\0".encode())
    name = f"{method.__name__}@{content.hexdigest()[:8]}"
    _NAMED[name] = method
    return name


def class_of(name: str) -> Any:
    """The class that had this name, or else the newest of its namesakes."""
    short = name.partition("@")[0]
    if not (namesakes := [method for method in DEFINED[::-1] if method.__name__ == short]):
        raise HidekitError(f"This run is of your own method {short}; define it in Python first.")
    if _NAMED.get(name) in namesakes:
        return _NAMED[name]
    return next((method for method in namesakes if name_of(method) == name), namesakes[0])


def has_changed(name: str) -> bool:
    return is_users(name) and name_of(class_of(name)) != name


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    """All that determines `value`, and nothing of its cell, line, address or Python version."""
    if value is None or isinstance(value, bool | int | float | complex | str | bytes):
        yield repr(value)
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype}{list(value.shape)}"
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(list(_parts(item, dict(seen)))) for item in value)
    elif isinstance(value, ModuleType) and not _is_users_module(value.__name__):
        yield value.__name__
    elif isinstance(value, type | FunctionType) and not _is_users_module(value.__module__):
        yield f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"
    elif id(value) in seen:
        yield "the one above"
    else:
        if isinstance(value, type | FunctionType | ModuleType):  # Many paths lead to each of these.
            seen[id(value)] = value
        else:
            seen = seen | {id(value): value}
        for part in _contents(value):
            yield from _parts(part, seen)
        yield "end"


def _contents(value: Any) -> list[Any]:
    if type(value) in (list, tuple, dict):
        return [type(value).__name__, *(value.items() if type(value) is dict else value)]
    if isinstance(value, type | ModuleType):
        members = sorted(vars(value).items())
        return [
            *getattr(value, "__bases__", ()),
            *(x for m in members if _written(value, *m) for x in m),
        ]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = dict(sorted(_reads(value.__code__, value.__globals__), key=lambda pair: pair[0]))
        code = _source(value) or value.__code__
        return [code, value.__defaults__, value.__kwdefaults__, *cells, *read, *read.values()]
    for wrapped in ("fget", "func", "__wrapped__"):  # Properties, partials and decorators.
        if inner := getattr(value, wrapped, None):
            return [inner, getattr(value, "args", None), getattr(value, "keywords", None)]
    if isinstance(value, Path) or type(value).__module__ in ("typing", "types"):
        return [str(value), *([vars(value)] if type(value).__name__ == "SimpleNamespace" else [])]
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:  # An open file or a lock determines nothing.
        return []
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _written(owner: Any, name: str, value: Any) -> bool:
    """Whether the user wrote this member, or Python added it."""
    if not name.startswith(("__", "_abc")):
        return True
    generated = hasattr(owner, "__dataclass_fields__") or hasattr(owner, "_fields")
    value = getattr(value, "__func__", value)
    if not isinstance(value, FunctionType) or name.startswith("__annotate"):
        return False
    return not generated or (_is_users_module(value.__module__) and bool(_source(value)))


def _reads(code: CodeType, space: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The globals that `code` reads, and the user's modules that it imports."""
    for step in (step for each in _nested(code) for step in dis.get_instructions(each)):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in space:
            if not step.argval.startswith("__"):
                yield step.argval, space[step.argval]
        elif step.opname == "IMPORT_NAME":
            with suppress(ImportError, ValueError):
                yield step.argval, import_module(step.argval)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def _source(function: Any) -> str | None:
    """Its text without comments, if that is what runs: its file may have been edited since.

    It stays on the function, and so travels with it to a worker that lacks the notebook's cell.
    """
    code = function.__code__
    if vars(function).get("_hidekit_source", [None])[0] != code:
        function._hidekit_source = code, None
        with suppress(OSError, SyntaxError, tokenize.TokenError):
            lines = inspect.getsourcelines(code)[0]
            if _compiles_to(code, "".join(linecache.getlines(code.co_filename))):
                for token in tokenize.generate_tokens(iter([*lines, ""]).__next__):
                    if token.type == tokenize.COMMENT:
                        lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
                text = "\n".join(line.rstrip() for line in lines if line.strip())
                function._hidekit_source = code, textwrap.dedent(text)
    return function._hidekit_source[1]


def _compiles_to(code: CodeType, text: str) -> bool:
    """A file is compiled whole, and a notebook's cell one statement at a time."""
    body = ast.parse(text).body
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | code.co_flags & 0x1000000  # Postponed annotations.
    units = (ast.Module(part, []) for part in (body, *([statement] for statement in body)))
    return any(code in _nested(compile(unit, "", "exec", flags, True)) for unit in units)


def _is_users_module(module: str) -> bool:
    """Whether it is a notebook or a file of the user's, and not an installed library."""
    found = sys.modules.get(module)
    file = getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), None)
    if file is None or module == "__main__":
        return module not in sys.builtin_module_names and not str(module).startswith("torch")
    return not (file.startswith(_INSTALLED) or "-packages" in file or module.startswith("torch."))
