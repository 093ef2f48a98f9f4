"""What a notebook has shown, so that it can be summed up and exported."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython
from IPython.display import Markdown, display

from hidekit.figures import text
from hidekit.study.findings import Findings


class Shown(NamedTuple):
    """A plot or a table, its findings, and a sentence on the runs that it lacks."""

    item: Any
    findings: Findings | None = None
    missing: str = ""
    stated: tuple[str, ...] = ()  # Caveats that the notebook has already printed.

    def _ipython_display_(self) -> None:
        if self.item is not None:
            display(self.item)
        if self.findings is not None:
            findings = self.findings if self.item is None else self.findings.without(self.stated)
            display(Markdown(findings.text))
        if self.missing:
            display(Markdown(text.markdown(self.missing)))


def with_present_globals(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that goes on seeing its cell's values when later cells reuse their names."""
    if not isinstance(function, FunctionType):
        return function
    names = dict(function.__globals__)
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Keeper:
    """The latest result under each name. That of a cell which has failed since is left out."""

    def __init__(self) -> None:
        self.shown: dict[str, Shown] = {}
        self.failed: set[str] = set()
        self._names_by_cell: dict[str, list[str]] = {}
        self._names_in_this_cell: list[str] = []
        self._shell = get_ipython()

    def keep(self, name: str, item: Any, findings: Findings | None, missing: str = "") -> Shown:
        if self._shell and not self.shown:
            self._shell.events.register("post_run_cell", self._after_cell)
        stated = self._stated(name, item, findings)
        self.shown[name] = Shown(item, findings, missing, stated)
        self.failed.discard(name)
        self._names_in_this_cell.append(name)
        return self.shown[name]

    def current(self) -> dict[str, Shown]:
        return {name: shown for name, shown in self.shown.items() if name not in self.failed}

    def _stated(self, name: str, item: Any, findings: Findings | None) -> tuple[str, ...]:
        """The caveats of `findings` that stand under `item`, or under an earlier figure."""
        notes = [getattr(item, "note", "")]
        for earlier, shown in self.shown.items():
            if earlier == name:
                break
            notes += [getattr(part, "note", "") for part in (shown.item, shown.findings)]
        caveats = findings.caveats if findings else []
        return tuple(caveat for caveat in caveats if caveat in " ".join(notes))

    def _after_cell(self, result: Any) -> None:
        names, self._names_in_this_cell = self._names_in_this_cell, []
        if result is None or result.info.cell_id is None:
            return
        earlier = self._names_by_cell.get(result.info.cell_id, [])
        if not result.success:
            self.failed |= set(earlier) - set(names)
        self._names_by_cell[result.info.cell_id] = names if result.success else earlier + names
