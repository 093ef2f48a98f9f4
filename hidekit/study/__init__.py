"""The papers' figures and tables, from our runs."""

from hidekit.study.findings import judge, judge_gains, judge_tasks
from hidekit.study.reproduction import Study
from hidekit.study.tables import published, tabulate

__all__ = ["Study", "judge", "judge_gains", "judge_tasks", "published", "tabulate"]
