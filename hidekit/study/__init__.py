"""The papers' figures and tables, from our runs."""

from hidekit.study.findings import Findings, combine, judge, judge_gains, judge_tasks
from hidekit.study.grid import Grid
from hidekit.study.library import NotRecorded, recorded
from hidekit.study.reproduction import Study
from hidekit.study.tables import paper_values, published, tabulate

__all__ = [
    "Findings",
    "Grid",
    "NotRecorded",
    "Study",
    "combine",
    "judge",
    "judge_gains",
    "judge_tasks",
    "paper_values",
    "published",
    "recorded",
    "tabulate",
]
