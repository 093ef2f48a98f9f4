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


def heading(metric: str) -> str:
    return _HEADINGS.get(metric, metric.upper())


def paper_heading(metric: str) -> str:
    return f"Paper: {heading(metric)}"


def theirs(results: pd.DataFrame, table: str | None, metric: str) -> pd.DataFrame:
    """For each row of `results`, the value in the paper's `table`, under a heading that says whose.

    Where the paper lacks their one data set and backbone, its first stands beside them.
    """
    rows = published()
    rows = rows[(rows["table"] == table) & (rows["metric"] == metric)]
    if rows.empty:
        return results[[]]
    rows = rows.replace({"backbone": {"sup-21k+1k": "sup-21k-1k"}})
    their_names, our_names = _row_names(rows, results)
    headings = pd.Series(paper_heading(metric), rows.index, name="heading")
    if table == "5":  # It has each value as first reported, and as reproduced.
        headings += ", " + rows["variant"]
    places = list(zip(results["data"], results["backbone"], strict=True))
    their_places = list(zip(rows["benchmark"], rows["backbone"], strict=True))
    if len(set(places)) == 1 and places[0] not in their_places:
        places = [their_places[0]] * len(places)
        headings += f" ({', '.join(map(title, their_places[0]))})"
    index = ["benchmark", "backbone", their_names.rename("name")]
    values = rows.pivot_table("value", index, headings.rename("heading"))
    wanted = [(*place, name) for place, name in zip(places, our_names, strict=True)]
    values = values.reindex(pd.MultiIndex.from_tuples(wanted))
    return values.set_axis(results.index).dropna(axis=1, how="all")


def paper_values(results: pd.DataFrame, table: str, metric: str = "faa") -> pd.Series:
    """For each row of `results`, the paper's value on the same data and backbone, or NaN."""
    name = paper_heading(metric)
    return theirs(results, table, metric).reindex(columns=[name])[name]


def _row_names(rows: pd.DataFrame, results: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Names by which a published table's `rows` and our `results` are matched."""
    if rows["method"].nunique() == 1:  # An ablation, whose rows are named as ours are.
        names = results["variant"].str.lower().str.replace("λ", "lambda").str.split(":").str[0]
        return rows["variant"], names
    # A variant under another name, such as "APG without generator", is not the paper's method.
    methods = results["method"].where(results["variant"] == results["method"].map(title), "")
    if rows["table"].iloc[0] in ("A2", "A4"):  # A stream's name ends in its protocol, as B0-T5.
        protocol = results["stream"].str.split().str[-1]
        return rows["method"] + " " + rows["variant"], methods + " " + protocol
    return rows["method"], methods


def protocols(results: pd.DataFrame, table: str | None) -> list[str]:
    """The sentences that must stand wherever our values and the paper's stand together."""
    configs = [config_of(record) for record in as_records(results)]
    trained = [config for config in configs if config.method_class.trains]
    sentences = [f"The paper's values are from its Table {table}."]
    if trained and trained[0].scale != "paper":
        count = trained[0].train_per_class
        images = f"{count} images a class" if count else "all of them too"
        recipes = {
            f"{c.epochs} {'epoch' if c.epochs == 1 else 'epochs'} at {c.image_size} px"
            for c in trained
        }
        epochs = " or ".join(sorted(recipes))
        sentences.append(
            "The paper has all training images, and 5 or more epochs at 224 px; "
            f"we have {images}, and {epochs}."
        )
    if not str(table).startswith("A"):  # Those are APG's, whose code has no such fault.
        sentences.append(
            "The paper's code lets a prediction depend on the test batch; "
            "here each image stands alone."
        )
    return sentences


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
    prefixes = pd.Series("", results.index)
    if within is None and results["data"].nunique() > 1:
        prefixes = results["data"].map(title) + " "
    if within is None and results["backbone"].nunique() > 1:
        within = "backbone"
    labels = results[["variant"]]
    if within:
        results = results.iloc[results[within].factorize()[0].argsort(kind="stable")]
        labels = results[[within, "variant"]].assign(**{within: results[within].map(title)})
    labels = labels.rename(columns=str.capitalize)

    def by_data(values: pd.DataFrame) -> pd.DataFrame:
        parts = [rows.add_prefix(name) for name, rows in values.groupby(prefixes, sort=False)]
        return pd.concat(parts).loc[results.index]

    ours = by_data(results[list(metrics)].rename(columns=heading))
    shown = [theirs(results, paper, metric) for metric in metrics if metric not in ("caa", "ffm")]
    beside = by_data(pd.concat([results[[]], *shown], axis=1)).dropna(axis=1, how="all")
    return Table(
        labels.join(ours),
        labels=labels.shape[1],
        lower_is_better=[column for column in ours if column.endswith("FFM")],
        beside=labels.join(beside).groupby(list(labels), sort=False).first(),
        runs=results,
        note=" ".join(protocols(results, paper)) if beside.size else "",
    )
