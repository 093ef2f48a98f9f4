"""The paper's Tables 3, 4 and 7: our values beside the published ones."""

import pandas as pd

from hidekit.figures.accuracy import Groups, all_records
from hidekit.figures.tables import Table
from hidekit.files import shipped

_BACKBONES = {"sup-21k": "Sup-21K", "ibot-1k": "iBOT-1K", "dino-1k": "DINO-1K"}


def published() -> pd.DataFrame:
    """The values in the papers' tables, one per row."""
    return pd.read_csv(shipped("data") / "published.csv", dtype={"table": str})


def _paper(table: str, *backbones: str) -> pd.DataFrame:
    """A table's FAA on Split CIFAR-100, by variant, with a column for each backbone."""
    rows = published().query(
        "paper == 'hide' and table == @table and benchmark == 'cifar100' and metric == 'faa'"
    )
    values = rows.pivot_table(index="variant", columns="backbone", values="value")
    return values[list(backbones)].rename(columns=lambda name: f"Paper FAA, {_BACKBONES[name]}")


def _table(label: str, groups: Groups, metrics: tuple[str, ...], paper: pd.DataFrame) -> Table:
    rows = [
        {label: name} | {metric: record.get(metric.lower()) for metric in metrics}
        for name, records in groups.items()
        for record in records or [{}]
    ]
    theirs = [name.lower().replace("λ", "lambda") for name in groups]
    beside = paper.reindex(theirs).set_axis(list(groups))
    return Table(pd.DataFrame(rows), beside=beside, runs=all_records(groups))


def table3(groups: Groups) -> Table:
    return _table("Components", groups, ("FAA", "CAA", "FFM"), _paper("3", "sup-21k", "dino-1k"))


def table4(groups: Groups) -> Table:
    return _table("CR weight", groups, ("FAA",), _paper("4", "ibot-1k", "dino-1k"))


def table7(groups: Groups) -> Table:
    return _table("Statistics", groups, ("FAA", "CAA", "FFM"), _paper("7", "sup-21k", "dino-1k"))
