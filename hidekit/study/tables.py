"""The paper's tables: our values beside the published ones."""

from collections.abc import Callable, Sequence

import pandas as pd

from hidekit.figures.accuracy import Groups, all_records
from hidekit.figures.names import method_title, title
from hidekit.figures.tables import Table
from hidekit.files import shipped
from hidekit.study.experiment import Found
from hidekit.study.grid import Cell

_THREE = ("FAA", "CAA", "FFM")


def published() -> pd.DataFrame:
    """The values in the papers' tables, one per row."""
    return pd.read_csv(shipped("data") / "published.csv", dtype={"table": str})


def _paper(table: str, *backbones: str) -> pd.DataFrame:
    """A table's FAA on Split CIFAR-100, by variant, with a column for each backbone."""
    rows = published().query(
        "paper == 'hide' and table == @table and benchmark == 'cifar100' and metric == 'faa'"
    )
    values = rows.pivot_table(index="variant", columns="backbone", values="value")
    return values[list(backbones)].rename(columns=lambda name: f"Paper FAA, {title(name)}")


def _as_published(name: str) -> str:
    return name.lower().replace("λ", "lambda")


def _table(label: str, groups: Groups, metrics: tuple[str, ...], paper: pd.DataFrame) -> Table:
    rows = [
        {label: name} | {metric: record.get(metric.lower()) for metric in metrics}
        for name, records in groups.items()
        for record in records or [{}]
    ]
    theirs = [_as_published(name) for name in groups]
    beside = paper.reindex(theirs).set_axis(list(groups))
    return Table(pd.DataFrame(rows), beside=beside, runs=all_records(groups))


def table3(groups: Groups) -> Table:
    return _table("Components", groups, _THREE, _paper("3", "sup-21k", "dino-1k"))


def table4(groups: Groups) -> Table:
    return _table("CR weight", groups, ("FAA",), _paper("4", "ibot-1k", "dino-1k"))


def table7(groups: Groups) -> Table:
    return _table("Statistics", groups, _THREE, _paper("7", "sup-21k", "dino-1k"))


def _grid(
    found: Found,
    label: str,
    metrics: Sequence[str],
    theirs: Callable[[Cell], dict[str, float | None]] = lambda _: {},
) -> Table:
    """A row for each backbone and variant, and columns for each data set."""
    several = len({cell.data for cell in found}) > 1
    rows = []
    beside: dict[tuple[str, str], dict[str, float | None]] = {}
    backbones = list(dict.fromkeys(cell.backbone for cell in found))
    for cell in sorted(found, key=lambda cell: backbones.index(cell.backbone)):
        data, backbone, row = cell.titled()
        start = f"{data} " if several else ""
        rows += [
            {"Backbone": backbone, label: row} | {start + m: record.get(m.lower()) for m in metrics}
            for record in found[cell] or [{}]
        ]
        values = {start + name: value for name, value in theirs(cell).items()}
        beside.setdefault((backbone, row), {}).update(values)
    frame = pd.DataFrame(rows)
    return Table(
        frame,
        labels=2,
        lower_is_better=[column for column in frame if column.endswith("FFM")],
        beside=pd.DataFrame.from_dict(beside, orient="index")
        .astype(float)
        .dropna(axis=1, how="all"),
        runs=all_records(found),
    )


def _lookup(table: str, by: str, variant: str | None = None) -> Callable[[Cell], float | None]:
    """A cell's published FAA. Its row is the paper's `method` or `variant`, as `by` says."""
    rows = published().query("paper == 'hide' and table == @table and metric == 'faa'")
    rows = rows.query("variant == @variant") if variant else rows
    rows = rows.replace({"backbone": {"sup-21k+1k": "sup-21k-1k"}})
    values = rows.set_index(["benchmark", "backbone", by])["value"].to_dict()
    return lambda cell: values.get((cell.data, cell.backbone, _as_published(cell.row)))


def _beside_paper(found: Found, table: str, by: str, metrics: Sequence[str]) -> Table:
    paper = _lookup(table, by)
    return _grid(found, by.capitalize(), metrics, lambda cell: {"FAA, paper": paper(cell)})


def every_method(found: Found) -> Table:
    titled = {
        cell._replace(row=method_title(records[0]["config"])) if records else cell: records
        for cell, records in found.items()
    }
    return _grid(titled, "Method", _THREE)


def table1(found: Found) -> Table:
    return _beside_paper(found, "1", "method", _THREE)


def table2(found: Found) -> Table:
    return _beside_paper(found, "2", "method", ["FAA"])


def table5(found: Found) -> Table:
    sources = {f"FAA, {kind}": _lookup("5", "method", kind) for kind in ("reported", "reproduced")}
    return _grid(found, "Method", ["FAA", "FFM"], lambda c: {k: v(c) for k, v in sources.items()})


def table6(found: Found) -> Table:
    return _beside_paper(found, "6", "variant", ["FAA"])


def table8(found: Found) -> Table:
    return _beside_paper(found, "8", "method", ["FAA", "FFM"])


def whole_ablation(table: str, found: Found) -> Table:
    return _beside_paper(found, table, "variant", _THREE if table == "7" else ["FAA"])


def tuning(found: Found) -> Table:
    rows = [
        {"Method": title(method), "Rate": f"{lr:g}", "Validation FAA": record.get("faa")}
        for (method, lr), records in found.items()
        for record in records or [{}]
    ]
    return Table(pd.DataFrame(rows), labels=2, runs=all_records(found))


def batch_dependence(found: Found) -> Table:
    """Labels that change, in per cent, from those that the images receive alone."""
    rows = [
        {"Labels changed (%)": title(name)}
        | {f"{r.order}, {r.batch_size}": r.changed for r in audit[1:].itertuples()}
        for name, (record,) in found.items()
        for audit in [pd.DataFrame(record["probes"]["batch_dependence"])]
    ]
    return Table(pd.DataFrame(rows), lower_is_better=rows[0], runs=all_records(found))


def by_method(place: str, found: Found) -> Table:
    """A row for each pair in `found` of a `place` and a method."""
    rows = [
        {place: name, "Method": title(method)}
        | {metric: record.get(metric.lower()) for metric in ("FAA", "CAA", "FFM")}
        for (name, method), records in found.items()
        for record in records or [{}]
    ]
    return Table(pd.DataFrame(rows), labels=2, runs=all_records(found))
