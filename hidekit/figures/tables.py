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
    values, indexed by row name; they are never bold and never stand in for a missing run.
    """

    def __init__(
        self,
        results: pd.DataFrame,
        *,
        lower_is_better: Collection[str] = ("FFM",),
        beside: pd.DataFrame | None = None,
        runs: Runs = (),
    ) -> None:
        self._label = str(results.columns[0])
        grouped = results.set_index(results.columns[0]).astype(float).groupby(level=0, sort=False)
        self.mean, self.std, self._count = grouped.mean(), grouped.std(), grouped.count()
        self._beside = (pd.DataFrame() if beside is None else beside).reindex(self.mean.index)
        self._lower, self.records = lower_is_better, as_records(runs)
        self._note = describe(self.records) if self.records else ""

    @property
    def data(self) -> pd.DataFrame:
        """The numbers, unformatted."""
        parts = {"mean": self.mean, "std": self.std, "runs": self._count}
        columns = {
            f"{name} {kind}": part[name] for name in self.mean for kind, part in parts.items()
        }
        return pd.DataFrame(columns).join(self._beside).rename_axis(self._label).reset_index()

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        head, *body = (" & ".join(row) + r" \\" for row in self._cells(text.latex, r"\textbf{%s}"))
        columns = "l" + "r" * (len(self.mean.columns) + len(self._beside.columns))
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body]
        lines += [r"\bottomrule", r"\end{tabular}", f"% {text.latex(self._note)}"]
        return "\n".join(lines) + "\n"

    def markdown(self) -> str:
        head, *body = self._cells(text.markdown, "**%s**")
        rows = [head, [":--", *["--:"] * (len(head) - 1)], *body]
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
        best = {c: shown[c].min() if c in self._lower else shown[c].max() for c in shown}
        rows = [[escape(name) for name in (self._label, *self.mean, *self._beside)]]
        for name in self.mean.index:
            row = [escape(name)]
            for column in self.mean:
                mean, std = shown.at[name, column], self.std.at[name, column]
                cell = "not run" if pd.isna(mean) else f"{mean:.2f}"
                cell = escape(cell if pd.isna(std) else f"{cell} ± {std:.2f}")
                row.append(bold % cell if mean == best[column] else cell)
            row += [escape("–" if pd.isna(v) else f"{v:.2f}") for v in self._beside.loc[name]]
            rows.append(row)
        return rows
