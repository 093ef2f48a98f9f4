"""hidekit: prompt-based continual learning with a frozen vision transformer.

The public surface is the names in `__all__`, and the `__all__` of `probes`, `figures`, `study`
and `widgets`. Those four load on first use, so that training needs no plotting library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hidekit.core.errors import HidekitError

if TYPE_CHECKING:
    from hidekit import figures, probes, study, widgets
    from hidekit.methods.base import Method
    from hidekit.methods.hide.method import HiDe
    from hidekit.runs.callbacks import TensorBoard
    from hidekit.runs.comparing import compare, summarise
    from hidekit.runs.run import Run, load, run
    from hidekit.runs.sweep import sweep
    from hidekit.runs.tuning import tune

__all__ = [
    "HiDe",
    "HidekitError",
    "Method",
    "Run",
    "TensorBoard",
    "compare",
    "figures",
    "load",
    "probes",
    "run",
    "study",
    "summarise",
    "sweep",
    "tune",
    "widgets",
]
_HOMES = {
    "HiDe": "methods.hide.method",
    "Method": "methods.base",
    "Run": "runs.run",
    "TensorBoard": "runs.callbacks",
    "compare": "runs.comparing",
    "load": "runs.run",
    "run": "runs.run",
    "summarise": "runs.comparing",
    "sweep": "runs.sweep",
    "tune": "runs.tuning",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"hidekit.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"hidekit.{name}")
    raise AttributeError(f"module 'hidekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
