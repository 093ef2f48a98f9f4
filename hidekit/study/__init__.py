"""The paper's figures and tables, from our runs."""

from hidekit.study.reproduction import Study
from hidekit.study.tables import published

__all__ = ["Study", "published"]
