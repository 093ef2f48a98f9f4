"""Whose code a method is, and whether a stored run of it may be returned.

Nothing can tell what Python code depends on. So a stored run is returned only for hidekit's
methods as they were released, and for a user's class that declares a `version`.

`python -m hidekit.methods` declares that the methods' present files are the released ones.
"""

import hashlib
import inspect
import json
import linecache
import re
import sys
from pathlib import Path
from typing import Any

from hidekit.core.errors import HidekitError
from hidekit.core.files import digest

DEFINED: list[Any] = []  # Every subclass of `hidekit.Method` outside hidekit, oldest first.
EDITED = "@edited"  # Ends the name of one of hidekit's methods that is not as it was released.
_PACKAGE = "hidekit.methods."
_RELEASED = Path(__file__).with_name("released.json")
_as_imported: dict[Any, dict[str, Any]] = {}  # The members of each module and class.
_edited_files: set[str] = set()


def is_users(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w+@[0-9a-f]{8}", name))


def register(method: Any) -> None:
    """Note a user's class as it is defined, since its file may be edited afterwards."""
    method._source_text = _class_statement(method.__name__)
    method._namesakes = sum(other.__name__ == method.__name__ for other in DEFINED)
    DEFINED.append(method)


def _class_statement(name: str) -> str:
    """The text of the `class` statement that is running. A bare prompt keeps none."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        linecache.checkcache(frame.f_code.co_filename)
        lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :]
        if lines and re.match(rf"\s*class {name}\b", lines[0]):
            return "".join(inspect.getblock(lines)).strip()
    return ""


def name_of(method: Any) -> str:
    """`Name@hash`, for a user's class. Without a version, each definition has its own hash."""
    sources = [vars(base).get("_source_text") for base in method.__mro__]
    version = repr(method.version) if is_reusable(method) else method._namesakes
    return f"{method.__name__}@{digest([text for text in sources if text], version)[:8]}"


def class_of(name: str) -> Any:
    """The user's class of this name, or else the newest of its namesakes."""
    short = name.partition("@")[0]
    if not (namesakes := [method for method in DEFINED[::-1] if method.__name__ == short]):
        raise HidekitError(
            f"This run is of your own method {short}; define it in Python first, or on the "
            f"command line give --method module:{short}."
        )
    return next((method for method in namesakes if name_of(method) == name), namesakes[0])


def is_reusable(method: Any) -> bool:
    return not why_not_reusable(method)


def why_not_reusable(method: Any) -> str:
    if changed := changed_part(method):
        return f"{changed} is not as it was released"
    if "_source_text" not in vars(method):
        return ""
    if vars(method).get("version") is None:
        return "to store and find its runs, declare `version = 1` in the class"
    return "" if method._source_text else "a version needs the class to be in a file or a notebook"


def changed_part(method: type) -> str:
    """The first of hidekit's modules or classes behind `method` that was edited or patched."""
    modules = {base.__module__ for base in method.__mro__} & _as_imported.keys()
    for name in sorted(_with_imports(modules)):
        if name in _edited_files or _is_patched(name, vars(sys.modules[name])):
            return name
    for base in method.__mro__:
        if base in _as_imported and _is_patched(base, vars(base)):
            return base.__name__
    return ""


def _with_imports(modules: set[str]) -> set[str]:
    """These modules of `hidekit.methods`, and all others there that they take names from."""
    found = set(modules)
    for name in modules:
        for value in _as_imported[name].values():
            found.add(
                value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
            )
    found &= _as_imported.keys()
    return found if found == modules else _with_imports(found)


def _is_patched(owner: Any, members: Any) -> bool:
    before, now = _as_imported[owner], _public(members)
    return before.keys() != now.keys() or any(now[name] is not before[name] for name in before)


def _public(members: Any) -> dict[str, Any]:
    return {name: value for name, value in members.items() if not name.startswith("__")}


def note_as_imported(methods: list[type]) -> None:
    """Remember the methods' modules and classes, so that a later patch shows."""
    released = json.loads(_RELEASED.read_text())
    for name, sha256 in _file_hashes().items():
        _as_imported[name] = _public(vars(sys.modules[name]))
        if released.get(name) != sha256:
            _edited_files.add(name)
    for method in methods:
        _as_imported.update({base: _public(vars(base)) for base in method.__mro__})


def _file_hashes() -> dict[str, str]:
    hashes = {}
    for name, module in sorted(sys.modules.items()):
        if name.startswith(_PACKAGE) and name != __name__ and not hasattr(module, "__path__"):
            text = Path(str(module.__file__)).read_text("utf-8")
            hashes[name] = hashlib.sha256(text.encode()).hexdigest()[:16]
    return hashes


def release() -> None:
    _RELEASED.write_text(json.dumps(_file_hashes(), indent=1) + "\n")
