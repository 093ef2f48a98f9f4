"""Settings as a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from hidekit.core.errors import HidekitError
from hidekit.core.files import write_atomically
from hidekit.methods import METHODS
from hidekit.methods.base import without
from hidekit.runs.config import Config, with_protocol


def read(file: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise HidekitError(f"Could not read {file}: {error.strerror}.") from error
    except ValueError as error:
        raise HidekitError(f"{file} is not valid TOML: {error}.") from error
    if not settings:
        raise HidekitError(f"{file} has no settings.")
    for name, value in settings.items():
        if isinstance(value, dict):
            raise HidekitError(f"{file} has a table [{name}]; settings stand at the top level.")
    if not isinstance(settings.get("scale", ""), str):
        raise HidekitError(f"scale in {file} must be one name, not {settings['scale']!r}.")
    return settings


def overruled(settings: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A file's `settings` under `flags`. Either may give the tasks as a `protocol`."""
    if "protocol" in flags:
        settings = without(settings, "tasks", "first_task")
    elif "tasks" in flags or "first_task" in flags:
        settings = with_protocol(settings)
    return settings | flags


def write(file: Path, config: Config, precision: str) -> None:
    """Every setting that the run read, so that a later change of defaults does not reach it."""
    settings = config.as_dict() | {"precision": precision}
    del settings["device"], settings["compile"]  # They are a matter of the machine.
    method = config.method_class
    if method not in METHODS.values():
        settings["method"] = f"{method.__module__}:{method.__name__}"
    settings = {name: "none" if value is None else value for name, value in settings.items()}
    write_atomically(file, tomli_w.dumps(settings).encode())
