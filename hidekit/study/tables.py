"""Our values beside the published ones."""

from collections.abc import Sequence

import pandas as pd

from hidekit.core.files import shipped
from hidekit.figures.tables import Table
from hidekit.runs.records import as_records, config_of, title

_HEADINGS = {"average_accuracy": "Avg. over stages", "last_accuracy": "Last stage"}


def published() -> pd.DataFrame:
    """The values in the papers' tables, one per row."""
    return pd.read_csv(shipped("data") / "published.csv", dtype={"table": str})


def theirs(results: pd.DataFrame, table: str | None, metric: str) -> pd.DataFrame:
    """For each row of `results`, the value in the paper's `table`, under a heading that says whose.

    Where the paper has none of their data sets and backbones, its first stands beside them.
    """
    rows = published().query("table == @table and metric == @metric") if table else pd.DataFrame()
    if rows.empty:
        return results[[]]
    rows = rows.replace({"backbone": {"sup-21k+1k": "sup-21k-1k"}})
    if table in ("A2", "A4"):
        keys = rows["method"] + " " + rows["variant"]
        own = results["method"] + " " + results["stream"].str.split().str[-1]
    elif rows["method"].nunique() > 1:
        keys, own = rows["method"], results["method"]
    else:
        keys = rows["variant"]
        own = results["variant"].str.lower().str.replace("λ", "lambda").str.split(":").str[0]
    heading = "Paper" + (", " + rows["variant"] if table == "5" else pd.Series("", rows.index))
    places = [*zip(results["data"], results["backbone"], strict=True)]
    if len({*places}) == 1 and places[0] not in zip(
        rows["benchmark"], rows["backbone"], strict=True
    ):
        places = [first := (rows["benchmark"].iloc[0], rows["backbone"].iloc[0])] * len(places)
        heading += f" ({', '.join(map(title, first))})"
    values = rows.pivot_table(
        "value", ["benchmark", "backbone", keys.rename("key")], heading.rename("heading")
    )
    index = pd.MultiIndex.from_tuples(
        [(*place, key) for place, key in zip(places, own, strict=True)]
    )
    return values.reindex(index).set_axis(results.index).dropna(axis=1, how="all")


def protocols(results: pd.DataFrame, table: str | None) -> str:
    """What must stand wherever ours and theirs stand together."""
    batch = (
        ""
        if str(table).startswith("A")
        else (" Its code lets a prediction depend on the test batch; here each image stands alone.")
    )
    configs = [config_of(r) for r in as_records(results) if config_of(r).method_class.trains]
    if not configs or configs[0].scale == "paper":
        return f"The paper's values are from its Table {table}.{batch}"
    each = " or ".join(sorted({f"{c.epochs} at {c.image_size} px" for c in configs}))
    count = configs[0].train_per_class
    images = f"{count} images a class" if count else "all of them too"
    return (
        f"The paper's Table {table} has all training images, and 5 or more epochs at 224 px. Ours "
        f"has {images}, and epochs: {each}.{batch}"
    )


def tabulate(
    results: pd.DataFrame,
    metrics: Sequence[str] = ("faa", "caa", "ffm"),
    *,
    within: str | None = None,
    paper: str | None = None,
) -> Table:
    """`Study.runs` with a row for each variant, and columns for each data set.

    Rows are grouped by the column `within`, or by backbone if there are several. `paper` is the
    number of a published table, whose values then stand beside ours.
    """
    if within is None and results["run"].notna().any():
        results = results[results["run"].notna().groupby(results["data"]).transform("any")]
    several = within is None and results["data"].nunique() > 1
    start = results["data"].map(title) + " " if several else pd.Series("", results.index)
    within = within or ("backbone" if results["backbone"].nunique() > 1 else None)
    order = results[within].factorize()[0].argsort(kind="stable") if within else slice(None)
    results = results.iloc[order]
    labels = pd.DataFrame({within.capitalize(): results[within].map(title)} if within else {})
    labels["Variant"] = results["variant"]

    def by_data(values: pd.DataFrame) -> pd.DataFrame:
        parts = [rows.add_prefix(name) for name, rows in values.groupby(start, sort=False)]
        return pd.concat(parts).loc[results.index]

    ours = by_data(results[list(metrics)].rename(columns=lambda m: _HEADINGS.get(m, m.upper())))
    shown = [theirs(results, paper, m) for m in metrics if m not in ("caa", "ffm")]
    beside = by_data(pd.concat(shown or [results[[]]], axis=1)).dropna(axis=1, how="all")
    return Table(
        labels.join(ours),
        labels=labels.shape[1],
        lower_is_better=[column for column in ours if column.endswith("FFM")],
        beside=labels.join(beside).groupby([*labels], sort=False).first(),
        runs=results,
        note=protocols(results, paper) if beside.size else "",
    )
