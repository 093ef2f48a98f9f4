"""Tables as LaTeX, Markdown and HTML: of any text, or of means over seeds with the best in bold."""

import html
import textwrap
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

import pandas as pd

from hidekit.core.errors import HidekitError, listing
from hidekit.figures import text
from hidekit.runs.records import (
    Record,
    Runs,
    as_records,
    config_of,
    describe,
    method_title,
    source_of,
)

_LONG = 26  # Characters. In LaTeX, a column with longer text is set as paragraphs.
_PARAGRAPH = r"\parbox[t]{%.2f\linewidth}{\raggedright %s\strut}"


class Bold(str):
    """A cell's text, to be shown in bold."""


class TextTable:
    """A table that shows `cells` as they are. Its first `labels` columns name the row.

    A `note` follows the line that describes the `runs`. `data` holds the numbers behind the cells.
    """

    _grouped = False  # Whether the first column names groups of rows.

    def __init__(
        self,
        cells: pd.DataFrame,
        *,
        labels: int = 1,
        runs: Runs = (),
        note: str = "",
        data: pd.DataFrame | None = None,
    ) -> None:
        self.cells, self.note, self._labels = cells, note, labels
        self.records = as_records(runs)
        self.data = cells if data is None else data

    def latex(self, inches: float | None = None, maths: bool = False, footer: bool = True) -> str:
        """A `tabular` for the booktabs package, above its note.

        With graphicx, it shrinks to fit the line, or `inches` if that is less.
        """
        escape = partial(text.latex, maths=maths)
        head = [_heading(str(name), maths) for name in self.cells.columns]
        body = self._rows(escape, r"\textbf{%s}")[1:]
        align = ["l" if column < self._labels else "r" for column in range(len(head))]
        for column, share in self._paragraph_widths().items():
            align[column] = "l"
            for row in body:
                row[column] = _PARAGRAPH % (share, row[column])
        if self._grouped:
            head, align, body = head[1:], align[1:], _under_group_names(body)
        width = r"\linewidth"
        if inches:
            width = rf"\ifdim\linewidth>{inches}in {inches}in\else\linewidth\fi"
        lines = [
            rf"\noindent\begin{{minipage}}{{{width}}}\centering\small",
            r"\setlength{\tabcolsep}{3pt}\providecommand{\resizebox}[3]{#3}%",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(align)}}}",
            r"\toprule",
            " & ".join(head) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in body),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\par\smallskip\raggedright\scriptsize {text.latex(self._foot(footer))}",
            r"\par\vspace{4pt}\end{minipage}%",
        ]
        return "\n".join(lines) + "\n"

    def markdown(self, footer: bool = True) -> str:
        rows = self._rows(text.markdown, "**%s**")
        return text.markdown_table(rows, self._labels, self._foot(footer))

    def __repr__(self) -> str:
        return self.markdown()

    def _repr_html_(self) -> str:
        head, *body = self._rows(html.escape, "<b>%s</b>")
        rows = ["".join(f"<th>{cell}</th>" for cell in head)]
        rows += ["".join(f"<td>{cell}</td>" for cell in row) for row in body]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{table}</table>'
            f"<small>{html.escape(self._foot())}</small></div>"
        )

    def _paragraph_widths(self) -> dict[int, float]:
        """The share of the line for each column of long text."""
        widths = {}
        for column in range(1 if self._grouped else 0, self.cells.shape[1]):
            if any(len(str(cell)) > _LONG for cell in self.cells.iloc[:, column]):
                widths[column] = 0.4 if column < self._labels else 0.25
        return widths

    def _foot(self, about_runs: bool = True) -> str:
        about = describe(self.records) if self.records and about_runs else ""
        return ". ".join(part for part in (about, self.note) if part)

    def _rows(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The head and then the body, as text of one format."""

        def formatted(cell: object) -> str:
            shown = escape(f"{cell:.4g}" if isinstance(cell, float) else str(cell))
            return bold % shown if isinstance(cell, Bold) else shown

        rows = [self.cells.columns, *self.cells.itertuples(index=False)]
        return [[formatted(cell) for cell in row] for row in rows]


class Table(TextTable):
    """`results` has one row per run: its first column names the table's row; the rest are values.

    In the `lower_is_better` columns, in any case, the least value is best. `beside` adds columns
    of published values, indexed by row name; they are never bold and never stand in for a missing
    run. With `labels=2`, two columns name the row, and the best is marked within each value of the
    first. A row or column without any value is left out, and named in the note.
    """

    def __init__(
        self,
        results: pd.DataFrame,
        *,
        labels: int = 1,
        lower_is_better: Collection[str] = ("FFM", "seconds"),
        beside: pd.DataFrame | None = None,
        runs: Runs = (),
        note: str = "",
    ) -> None:
        names = [results[key].astype(object).fillna("None") for key in results.columns[:labels]]
        try:
            values = results.iloc[:, labels:].astype(float)
        except (TypeError, ValueError) as error:
            raise HidekitError(
                f"After the first {labels} columns, a table takes numbers ({error})."
            ) from error
        groups = values.groupby(names, sort=False)
        self.mean = groups.mean().dropna(how="all").dropna(axis=1, how="all")
        self.std = groups.std().reindex_like(self.mean)
        self._grouped = labels == 2
        records, ran = as_records(runs), values.notna().any(axis=1)
        records_by_row = pd.Series([[] for _ in self.mean.index], self.mean.index, dtype=object)
        if records and len(records) == ran.sum():  # Then each row of `results` is that run.
            each = pd.Series(records, ran.index[ran], dtype=object)
            records_by_row = each.groupby([name[ran] for name in names]).agg(list)[self.mean.index]

        extra = self.mean[[]]
        if beside is not None and beside.size:
            extra = pd.DataFrame(beside).reindex(self.mean.index).dropna(axis=1, how="all")
        if len({source_of(record) for row in records_by_row for record in row}) > 1:
            extra = extra.assign(Runs=records_by_row.map(_count_sources))
        shown = pd.concat([self._means(lower_is_better), extra.map(_published)], axis=1)
        cells = shown.reset_index().astype(object)
        for place, row in enumerate(records_by_row):
            if any(record.get("stores_images") for record in row):
                cells.iloc[place, labels - 1] = f"{cells.iloc[place, labels - 1]} †"

        parts = {"mean": self.mean, "std": self.std, "runs": groups.count()}
        numbers = {f"{c} {kind}": part[c] for c in self.mean for kind, part in parts.items()}
        data = pd.concat([pd.DataFrame(numbers, self.mean.index), extra], axis=1).reset_index()
        notes = note, _not_run(groups.mean(), self.mean), _who_stores_images(records)
        note = " ".join(part for part in notes if part)
        super().__init__(cells, labels=labels, runs=records, note=note, data=data)

    def _means(self, lower_is_better: Collection[str]) -> pd.DataFrame:
        lower = {str(name).lower() for name in lower_is_better}
        levels = list(range(self.mean.index.nlevels - 1))
        columns = {}
        for name, means in self.mean.round(2).items():
            scores = -means if str(name).lower() in lower else means
            best = scores.groupby(level=levels).transform("max") if levels else scores.max()
            all_tie = scores.count() > 1 and scores.min() == scores.max()
            bold = (scores == best) & (not all_tie)
            columns[name] = list(map(_mean_cell, means, self.std[name], bold))
        return pd.DataFrame(columns, self.mean.index, dtype=object)


def _mean_cell(mean: float, std: float, best: bool) -> str:
    if pd.isna(mean):
        return "not run"
    cell = f"{mean:.2f}" if pd.isna(std) else f"{mean:.2f} ± {std:.2f}"
    return Bold(cell) if best else cell


def _published(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return "–" if pd.isna(value) else f"{value:.2f}"


def _count_sources(records: list[Record]) -> str:
    counts = Counter(source_of(record) for record in records)
    return ", ".join(f"{count} {source}" for source, count in counts.items())


def _who_stores_images(records: list[Record]) -> str:
    names = {method_title(config_of(r)) for r in records if r.get("stores_images")}
    return f"† Stores images of earlier tasks: {listing(sorted(names))}." if names else ""


def _not_run(whole: pd.DataFrame, kept: pd.DataFrame) -> str:
    """A sentence on the rows and columns left out. A group with no row left is named once."""
    if kept.empty:
        return "Nothing here has been run."
    names = []
    for row in whole.index.difference(kept.index, sort=False):
        if not isinstance(row, tuple):
            names.append(row)
        elif row[0] in kept.index:
            names.append(f"{row[-1]} ({row[0]})")
        else:
            names.append(row[0])
    names += list(whole.columns.difference(kept.columns, sort=False))
    return f"Not run: {listing(dict.fromkeys(names))}." if names else ""


def _heading(name: str, maths: bool) -> str:
    """A long heading on several lines. A formula is never broken."""
    lines = [name] if maths else textwrap.wrap(name, 12, break_long_words=False)
    escaped = r"\\".join(text.latex(line, maths) for line in lines)
    return rf"\begin{{tabular}}[b]{{@{{}}c@{{}}}}{escaped}\end{{tabular}}" if lines[1:] else escaped


def _under_group_names(body: list[list[str]]) -> list[list[str]]:
    """The rows without their first cell, which stands once above each group."""
    rows, last = [], None
    for group, *row in body:
        if group != last:
            rows.append([rf"\multicolumn{{{len(row)}}}{{l}}{{\emph{{{group}}}}}"])
        rows.append(row)
        last = group
    return rows
