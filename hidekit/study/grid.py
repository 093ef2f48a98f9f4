"""The paper's grid of data sets, backbones and seeds, and the part of it that a scale runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from hidekit.config import Config
from hidekit.figures.names import title

Changes = Mapping[str, Any]
PAPER_BACKBONES = ("sup-21k", "ibot-21k", "ibot-1k", "dino-1k", "moco-1k")
_SMALL_BACKBONES = {"demo": ("dinov2-small",), "laptop": ("dinov2-small", "sup-21k")}
_COSTLY = ("apg", "ranpac", "slca", "finetune", "joint")


class Variant(NamedTuple):
    """Changes to the scale's preset. One that is not `needed` is shown only if it has a record."""

    changes: Changes
    probes: tuple[str, ...] = ()
    seeds: int = 1
    needed: bool = True


class Cell(NamedTuple):
    """A place in one of the paper's tables."""

    data: str
    backbone: str
    row: str

    def titled(self) -> "Cell":
        data, backbone = (title(PurePath(name).name) for name in self[:2])
        return Cell(data, backbone, title(self.row))


@dataclass(frozen=True)
class Grid:
    """A data set or backbone among the user's settings, named in `fixed`, replaces that axis."""

    base: Config
    fixed: frozenset[str]

    @property
    def paper(self) -> bool:
        return self.base.scale == "paper"

    def cells(
        self,
        rows: Mapping[str, Changes],
        benchmarks: Iterable[str] = ("cifar100",),
        backbones: Iterable[str] = PAPER_BACKBONES,
        probes: tuple[str, ...] = (),
    ) -> dict[Cell, Variant]:
        """At `paper` scale, every combination. A smaller scale runs its own data with one seed."""
        base = self.base
        if "data" in self.fixed:
            benchmarks = [base.data]
        elif not self.paper:
            benchmarks = [base.data if data == "cifar100" else data for data in benchmarks]
        if "backbone" in self.fixed:
            backbones = [base.backbone]
        elif not self.paper:
            backbones = _SMALL_BACKBONES[base.scale]
        return {
            Cell(data, backbone, row): Variant(
                {**changes, "data": data, "backbone": backbone},
                probes,
                seeds=3 if self.paper else 1,
                needed=self.paper or self._affordable(data, backbone, changes),
            )
            for data in benchmarks
            for backbone in backbones
            for row, changes in rows.items()
        }

    @property
    def short(self) -> Changes:
        """A sweep's stream: at `laptop` scale, 30 of CIFAR-100's classes in 5 tasks."""
        own = self.fixed & {"data", "tasks", "first_task", "classes_per_task"}
        return (
            {"tasks": 5, "classes_per_task": 6} if self.base.scale == "laptop" and not own else {}
        )

    def unless_fixed(self, changes: Changes) -> Changes:
        """`changes`, less what the user has set. The user's data keeps its own tasks."""
        kept = self.fixed | ({"tasks", "first_task"} if "data" in self.fixed else set())
        return {key: value for key, value in changes.items() if key not in kept}

    def _affordable(self, data: str, backbone: str, changes: Changes) -> bool:
        own_backbone = backbone == self.base.backbone
        return data == self.base.data and (own_backbone or changes.get("method") not in _COSTLY)


def methods(*names: str) -> dict[str, Changes]:
    return {name: {"method": name} for name in names}
