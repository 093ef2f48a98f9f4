"""Methods and backbones side by side."""

import html
from collections.abc import Iterator, Sequence

from hidekit.core.errors import HidekitError
from hidekit.figures.accuracy import METRICS, methods_plot, results_frame
from hidekit.runs.records import as_records
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.widgets.base import Choices, Panel, Several, View, drawn, menu, row, run_code

_TABLES = ("every-method", "table1", "table2", "table8")


class MethodComparison(Panel):
    """Choose data, a metric, methods and backbones, from a study's records or from runs."""

    def __init__(self, source: Study | Sequence[Run]) -> None:
        if isinstance(source, Study):
            self._records = source.records(*_TABLES)
            self._source = f"{source!r}.records{_TABLES!r}"
        else:
            runs = [source] if isinstance(source, Run) else list(source)
            calls = (run_code(run.config, run.folder.parent) for run in runs)
            self._records, self._source = as_records(runs), f"[{', '.join(calls)}]"
        if not self._records:
            raise HidekitError('There is nothing to compare yet; try study.reproduce("table1").')
        self._frame = results_frame(self._records)
        names = {key: list(self._frame[key].unique()) for key in ("data", "method", "backbone")}
        controls = {
            "data": menu("Data", names["data"], names["data"][0]),
            "metric": menu("Metric", {label: key for key, label in METRICS.items()}, "faa"),
            **{key: Several(f"{key.capitalize()}s", names[key]) for key in ("method", "backbone")},
        }
        c = list(controls.values())
        super().__init__("comparison", controls, [row(*c[:2]), *c[2:]])

    def _views(self, choices: Choices) -> Iterator[View]:
        metric, query = (
            choices["metric"],
            (
                f"data == {choices['data']!r} and method in {list(choices['method'])} "
                f"and backbone in {list(choices['backbone'])}"
            ),
        )
        rows = self._frame.query(query)
        if rows.empty:
            raise HidekitError("No run has this data and one of these methods and backbones.")
        means = rows.groupby(["method", "backbone"])[metric].mean()
        best = means.idxmin() if metric == "ffm" else means.idxmax()
        summary = f"Best here: <b>{html.escape(' with '.join(best))}</b>, at {means[best]:.2f}."
        code = (
            f"compared = {self._source}\n"
            f"rows = hidekit.figures.results_frame(compared).query({query!r})\n"
            f"print(rows[['method', 'backbone', {metric!r}, 'source']])\n"
            f"hidekit.figures.methods_plot([compared[i] for i in rows.index], {metric!r})"
        )
        chosen = [self._records[index] for index in rows.index]
        yield drawn(summary, code, lambda: methods_plot(chosen, metric))
