"""A user's class from `--method module:Class`. Only the command line imports code by name."""

import sys
from importlib import import_module
from pathlib import Path

from hidekit.core.errors import HidekitError
from hidekit.methods.base import Method


def import_class(name: str) -> type[Method]:
    """The class that `module:Class` names. The working folder is searched first."""
    module_name, _, class_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), class_name)):
        raise HidekitError(f"Give a class as module:Class, such as mine:MergedLoRA, not {name!r}.")
    if module_name == "__main__":
        raise HidekitError(
            f"{class_name} was defined in a notebook or a script. Put it in a file such as "
            f"mine.py, and give --method mine:{class_name}."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        hint = " Name the module without .py." if module_name.endswith(".py") else ""
        raise HidekitError(
            f"Could not import {module_name} from {Path.cwd()}: {error}.{hint}"
        ) from error
    method = getattr(module, class_name, None)
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise HidekitError(f"{module_name} has no subclass of hidekit.Method named {class_name}.")
    return method
