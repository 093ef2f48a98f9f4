"""Methods and backbones side by side."""

import html
from collections.abc import Iterator, Sequence

from hidekit.core.errors import HidekitError
from hidekit.figures.accuracy import METRICS, methods_plot, results_frame
from hidekit.runs.records import as_records
from hidekit.runs.run import Run
from hidekit.study import Study
from hidekit.widgets.base import Choices, Panel, View, drawn
from hidekit.widgets.controls import Several, menu, row
from hidekit.widgets.snippets import opening

_TABLES = ("every-method", "table1", "table2", "table8")


class MethodComparison(Panel):
    """Choose data, a metric, methods and backbones, from a study's records or from runs."""

    def __init__(self, source: Study | Sequence[Run]) -> None:
        self._records = as_records(
            source.records(*_TABLES) if isinstance(source, Study) else source
        )
        self._frame = results_frame(self._records)
        data = list(self._frame["data"].unique())
        menus = {
            "data": menu("Data", data, data[0] if data else None),
            "metric": menu("Metric", {label: key for key, label in METRICS.items()}, "faa"),
        }
        boxes = {
            "method": Several("Methods", list(self._frame["method"].unique())),
            "backbone": Several("Backbones", list(self._frame["backbone"].unique())),
        }
        super().__init__("comparison", menus | boxes, [row(*menus.values()), *boxes.values()])

    def _views(self, choices: Choices) -> Iterator[View]:
        frame, metric = self._frame, choices["metric"]
        if frame.empty:
            yield View('There is nothing to compare yet. study.reproduce("table1") trains.', "")
            return
        ticked = frame["method"].isin(choices["method"]) & frame["backbone"].isin(
            choices["backbone"]
        )
        rows = frame[ticked & (frame["data"] == choices["data"])]
        if rows.empty:
            raise HidekitError("No run has this data and one of these methods and backbones.")
        chosen = [self._records[index] for index in rows.index]
        means = rows.groupby(["method", "backbone"])[metric].mean()
        best = means.idxmin() if metric == "ffm" else means.idxmax()
        summary = f"Best here: <b>{html.escape(' with '.join(best))}</b>, at {means[best]:.2f}."
        code = [
            "compared = [",
            *(f"    {opening(record)}," for record in chosen),
            "]",
            f"print(hidekit.figures.results_frame(compared)[['method', 'backbone', {metric!r}]])",
            f"hidekit.figures.methods_plot(compared, {metric!r})",
        ]
        yield drawn(summary, code, lambda: methods_plot(chosen, metric))
