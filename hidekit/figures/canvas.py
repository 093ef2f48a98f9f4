"""A figure that knows its data and records, fits a column, and is never left open in pyplot."""

import base64
import io
import math
import re
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, MaxNLocator

from hidekit.figures.style import literal_style, width
from hidekit.runs.records import Record, Runs, as_records, describe

SCREEN_WIDTH = 825  # CSS pixels. The picture has more, for sharp screens.
_SCREEN_DPI = 200
_ROOMY = 4.4  # Inches. Below this, panels that stood side by side are stacked.
_LEGEND_MOST = 30


class Plot(Figure):
    """A matplotlib figure with the `data` that it shows and the `records` that they came from."""

    data: pd.DataFrame | None
    records: Sequence[Record]
    entries: dict[str, Any]  # Of its legend.

    def png(self, dpi: int = _SCREEN_DPI) -> bytes:
        picture = io.BytesIO()
        with literal_style():
            self.savefig(picture, format="png", dpi=dpi)
        return picture.getvalue()

    def html(self) -> str:
        return picture_html(self.png())

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"image/png": self.png()}, {"image/png": {"width": SCREEN_WIDTH}}

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": SCREEN_WIDTH}

    def fit(self, inches: float) -> None:
        """Arrange the panels and the legend for a column of this width."""
        panels, height = [ax for ax in self.axes if ax.get_subplotspec()], self.get_figheight()
        rows, columns = cast(Any, panels[0].get_gridspec()).get_geometry()
        if inches < _ROOMY and len(panels) == 2 and panels[0].get_box_aspect():
            height *= 0.85  # Two square pictures are compared best side by side.
        elif inches < _ROOMY and 1 < columns < 6 and all(ax.axison for ax in panels):
            height *= 0.85 * self._stack(panels) / rows
        self.set_size_inches(inches, height)
        self._add_legend()

    def _stack(self, panels: list[Axes]) -> int:
        """Put the panels in one column, or many in two. Returns the number of rows."""
        columns = 1 if len(panels) < 4 else 2
        grid = GridSpec(math.ceil(len(panels) / columns), columns, self)
        for index, ax in enumerate(panels):
            ax.set_subplotspec(grid[index])
            ax.tick_params(labelleft=True, labelbottom=True)
            ax.set_ylabel(ax.get_ylabel() or panels[0].get_ylabel(), visible=True)
        return grid.nrows

    def _add_legend(self) -> None:
        """Above the panels, in as many columns as fit."""
        for columns in range(min(6, len(self.entries)), 0, -1):
            self.legends.clear()
            legend = self.legend(
                list(self.entries.values()),
                [wrapped(name, 48) for name in self.entries],
                loc="outside upper center",
                ncols=columns,
                columnspacing=1,
                handletextpad=0.4,
                labelspacing=0.25,
                borderpad=0,
            )
            if legend.get_window_extent().width < 0.98 * self.bbox.width:
                break


def finish(
    drawn: Any, data: pd.DataFrame | None = None, runs: Runs = (), *, height: float = 2.4
) -> Plot:
    """Make a seaborn grid, an `ax` or a figure ready to show and to export.

    It gets one legend above all panels, and a footer that states its scale, backbone, seeds and
    whose runs it shows. `height` is in inches.
    """
    plot = drawn.figure
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close(plot)
    plot.__class__ = Plot  # seaborn offers no way to choose its figure's class.
    FigureCanvasAgg(plot)
    plot.data, plot.records, plot.entries = data, as_records(runs), {}
    with literal_style():
        plot.legends.clear()
        for ax in plot.axes:
            ax.legend_ = None
            _tidy(ax)
            # matplotlib's own search would drop a name that starts with an underscore.
            for artist in (*ax.lines, *ax.patches, *ax.collections):
                if not re.match(r"_child|_nolegend|_$|$", label := artist.get_label() or ""):
                    plot.entries.setdefault(label, artist)
        plot.entries = plot.entries if len(plot.entries) <= _LEGEND_MOST else {}
        if plot.records:
            plot.supxlabel(
                describe(plot.records), fontsize=6, color="0.35", wrap=True, gid="footer"
            )
        for text in plot.findobj(Text):
            if "$" in text.get_text():  # A formula only where a logarithmic axis wrote it.
                text.set_parse_math("mathdefault" in text.get_text())
        plot.set_layout_engine("constrained")
        plot.set_size_inches(width("neurips"), height)
        plot.fit(width("neurips"))
    return plot


def _tidy(ax: Axes) -> None:
    """Whole ticks where things are counted, and long names on several lines."""
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_units() is not None and len(ticks := axis.get_ticklocs()):
            names = axis.get_major_formatter().format_ticks(list(ticks))
            axis.set_ticks(ticks, [wrapped(name) for name in names])
        elif axis is ax.xaxis and type(axis.get_major_locator()) is AutoLocator:
            axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    for label in (ax.xaxis.label, ax.yaxis.label, ax.title):  # Its user may yet write a formula.
        label.set_parse_math("$" not in label.get_text())


@contextmanager
def new_plot(
    data: pd.DataFrame, runs: Runs, height: float, columns: int = 1, rows: int = 1, **grid: Any
) -> Iterator[tuple[Plot, Any]]:
    """Axes to draw on, without pyplot, since widgets draw from threads."""
    with literal_style():
        plot = Plot(figsize=(width("neurips"), height))
        FigureCanvasAgg(plot)
        yield plot, plot.subplots(rows, columns, squeeze=False, **grid).ravel()
        finish(plot, data, runs, height=height)


def heat_map(table: pd.DataFrame, ax: Axes, most: float = 100) -> None:
    """`table`, shaded from 0 to `most` per cent. A small one has its numbers, a large one a bar."""
    large = max(table.shape) > 12
    named = not pd.api.types.is_numeric_dtype(table.columns)
    most_ticks = 30 if named else 10
    sns.heatmap(
        table,
        ax=ax,
        cmap="cividis",
        vmin=0,
        vmax=most,
        annot=not large,
        fmt=".0f",
        annot_kws={"size": 5.5},
        cbar=large,
        cbar_ax=ax.inset_axes((1.02, 0, 0.04, 1)) if large else None,
        xticklabels=math.ceil(table.shape[1] / most_ticks),
        yticklabels=math.ceil(table.shape[0] / most_ticks),
    )
    ax.tick_params(labelrotation=0, length=2)
    if named:
        ax.tick_params(labelsize=5.5 if large else 7)
        ax.tick_params(axis="x", labelrotation=90)


def wrapped(name: str, width: int = 26) -> str:
    """A long name on several lines. Its own line breaks stay."""
    return "\n".join(textwrap.fill(line, width) for line in name.splitlines())


def picture_html(png: bytes) -> str:
    encoded = base64.b64encode(png).decode()
    return f'<img alt="A plot" width="{SCREEN_WIDTH}" src="data:image/png;base64,{encoded}">'
