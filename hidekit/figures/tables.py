"""Tables of mean ± standard deviation over seeds, with the best value in bold."""

import html
from collections.abc import Callable, Collection

import pandas as pd

from hidekit.figures import text
from hidekit.runs.record import describe
from hidekit.runs.run import Runs, as_records


class Table:
    """`results` has one row per run: its first column names the table's row; the rest are values.

    In the `lower_is_better` columns the least value is best. `beside` adds columns of published
    values, indexed by row name; they are never bold and never stand in for a missing run. With
    `labels=2`, two columns name the row, and the best is marked within each value of the first.
    """

    def __init__(
        self,
        results: pd.DataFrame,
        *,
        labels: int = 1,
        lower_is_better: Collection[str] = ("FFM",),
        beside: pd.DataFrame | None = None,
        runs: Runs = (),
    ) -> None:
        self._labels = [str(name) for name in results.columns[:labels]]
        values = results.set_index(list(results.columns[:labels])).astype(float)
        grouped = values.groupby(level=list(range(labels)), sort=False)
        self.mean, self.std, self._count = grouped.mean(), grouped.std(), grouped.count()
        empty = beside is None or beside.empty
        self._beside = self.mean[[]] if empty else pd.DataFrame(beside).reindex(self.mean.index)
        self._lower, self.records = lower_is_better, as_records(runs)
        self._note = describe(self.records) if self.records else ""

    @property
    def data(self) -> pd.DataFrame:
        """The numbers, unformatted."""
        parts = {"mean": self.mean, "std": self.std, "runs": self._count}
        columns = {
            f"{name} {kind}": part[name] for name in self.mean for kind, part in parts.items()
        }
        return (
            pd.concat([pd.DataFrame(columns), self._beside], axis=1)
            .rename_axis(self._labels)
            .reset_index()
        )

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        head, *body = (" & ".join(row) + r" \\" for row in self._cells(text.latex, r"\textbf{%s}"))
        columns = "l" * len(self._labels) + "r" * (
            len(self.mean.columns) + len(self._beside.columns)
        )
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}", f"% {text.latex(self._note)}"]
        return "\n".join(lines) + "\n"

    def markdown(self) -> str:
        head, *body = self._cells(text.markdown, "**%s**")
        rows = [head, [":--" if i < len(self._labels) else "--:" for i in range(len(head))], *body]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([*lines, "", text.markdown(self._note)]).rstrip() + "\n"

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

    def _cells(self, escape: Callable[[object], str], bold: str) -> list[list[str]]:
        shown = self.mean.round(2)
        signed = shown * [-1 if column in self._lower else 1 for column in shown]
        groups = list(range(len(self._labels) - 1))
        best = signed == (signed.groupby(level=groups).transform("max") if groups else signed.max())
        rows = [[escape(name) for name in (*self._labels, *self.mean, *self._beside)]]
        for place, name in enumerate(self.mean.index):
            row = [escape(label) for label in (name if groups else [name])]
            for column in self.mean:
                mean, std = shown[column].iloc[place], self.std[column].iloc[place]
                cell = "not run" if pd.isna(mean) else f"{mean:.2f}"
                cell = escape(cell if pd.isna(std) else f"{cell} ± {std:.2f}")
                row.append(bold % cell if best[column].iloc[place] else cell)
            row += [escape("–" if pd.isna(v) else f"{v:.2f}") for v in self._beside.iloc[place]]
            rows.append(row)
        return rows
