"""Tables of mean ± standard deviation over seeds, with the best value in bold."""

import html
import textwrap
from collections import Counter
from collections.abc import Callable, Collection
from functools import partial

import pandas as pd

from hidekit.core.errors import HidekitError
from hidekit.figures import text
from hidekit.runs.records import Runs, as_records, describe, source_of


def _counted(sources: Collection[str]) -> str:
    return ", ".join(f"{count} {source}" for source, count in Counter(sources).items())


class Table:
    """`results` has one row per run: its first column names the table's row; the rest are values.

    In the `lower_is_better` columns, in any case, the least value is best. `beside` adds columns
    of published values, indexed by row name; they are never bold and never stand in for a missing
    run. With `labels=2`, two columns name the row, and the best is marked within each value of the
    first. A `note` follows the line that describes the `runs`.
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
        self._labels, self.records = [*results.columns[:labels]], as_records(runs)
        named = {key: results[key].astype(object).fillna("None") for key in self._labels}
        try:
            values = results.iloc[:, labels:].astype(float)
        except (TypeError, ValueError) as error:
            raise HidekitError(
                f"After the first {labels} columns, a table takes numbers ({error})."
            ) from error
        grouped = values.groupby([*named.values()], sort=False)
        self.mean, self.std, self._count = grouped.mean(), grouped.std(), grouped.count()
        self._beside = (
            pd.DataFrame(beside).reindex(self.mean.index)
            if beside is not None and beside.size
            else self.mean[[]]
        )
        sources, ran = [*map(source_of, self.records)], values.notna().any(axis=1)
        if len({*sources}) > 1 and len(sources) == ran.sum():  # Say in each row whose runs it has.
            each = pd.Series(sources, ran.index[ran]).groupby([n[ran] for n in named.values()])
            counts = each.agg(_counted)
            self._beside = self._beside.assign(Runs=counts)
        self._lower = {str(name).lower() for name in lower_is_better}
        self._note = ". ".join(filter(None, [describe(self.records) if self.records else "", note]))

    @property
    def data(self) -> pd.DataFrame:
        """The numbers, unformatted."""
        parts = {"mean": self.mean, "std": self.std, "runs": self._count}
        columns = {
            f"{name} {kind}": part[name] for name in self.mean for kind, part in parts.items()
        }
        return pd.concat([pd.DataFrame(columns), self._beside], axis=1).reset_index()

    def latex(self, inches: float | None = None, maths: bool = False) -> str:
        """A `tabular` for the booktabs package. With graphicx, one wider than `inches` shrinks."""
        escape = partial(text.latex, maths=maths)
        head, *body = self._cells(escape, r"\textbf{%s}")
        if inches:  # Narrower: long headings break, and a group is named once, above its rows.
            names = (
                textwrap.wrap(str(n), 999 if maths else 12, break_long_words=False)
                for n in self._names()
            )
            head = [
                r"\shortstack{" + r"\\".join(map(escape, n)) + "}" if n[1:] else escape(*n or [""])
                for n in names
            ]
            if len(self._labels) == 2:
                head, rows, body = head[1:], body, []
                for index, (group, *row) in enumerate(rows):
                    if not index or group != rows[index - 1][0]:
                        body.append([rf"\multicolumn{{{len(head)}}}{{l}}{{\emph{{{group}}}}}"])
                    body.append(row)
        values = len(self.mean.columns) + len(self._beside.columns)
        top, *rest = (" & ".join(row) + r" \\" for row in (head, *body))
        lines = [rf"\begin{{tabular}}{{{'l' * (len(head) - values)}{'r' * values}}}", r"\toprule"]
        lines += [top, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}"]
        if inches:
            start = r"{\small\setlength{\tabcolsep}{3pt}\providecommand{\resizebox}[3]{#3}%"
            shrink = rf"\resizebox{{\ifdim\width>{inches}in {inches}in\else\width\fi}}{{!}}{{%"
            lines = [start, shrink, *lines[:-1], lines[-1] + "}}%"]
        return "\n".join([*lines, f"% {text.latex(self._note)}"]) + "\n"

    def markdown(self) -> str:
        return text.markdown_table(
            self._cells(text.markdown, "**%s**"), len(self._labels), self._note
        )

    def __repr__(self) -> str:
        return self.markdown()

    def _repr_html_(self) -> str:
        rows = self._cells(lambda cell: html.escape(str(cell)), "<b>%s</b>")
        tags = ["th"] + ["td"] * len(rows)
        body = "".join(
            "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(tags, rows, strict=False)
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table>{body}</table>'
            f"<small>{html.escape(self._note)}</small></div>"
        )

    def _names(self) -> list[object]:
        return [*self._labels, *self.mean, *self._beside]

    def _cells(self, escape: Callable[[object], str], bold: str) -> list[list[str]]:
        shown = self.mean.round(2)
        signed = shown * [-1 if str(column).lower() in self._lower else 1 for column in shown]
        groups = list(range(len(self._labels) - 1))
        best = signed == (
            signed.groupby(level=groups, sort=False).transform("max") if groups else signed.max()
        )
        rows = [[*map(escape, self._names())]]
        for place, name in enumerate(self.mean.index):
            row = [escape(label) for label in (name if groups else [name])]
            for column in self.mean:
                mean, std = shown[column].iloc[place], self.std[column].iloc[place]
                cell = "not run" if pd.isna(mean) else f"{mean:.2f}"
                cell = escape(cell if pd.isna(std) else f"{cell} ± {std:.2f}")
                row.append(bold % cell if best[column].iloc[place] else cell)
            for value in self._beside.iloc[place]:
                row.append(
                    escape(
                        value
                        if isinstance(value, str)
                        else "–"
                        if pd.isna(value)
                        else f"{value:.2f}"
                    )
                )
            rows.append(row)
        return rows
