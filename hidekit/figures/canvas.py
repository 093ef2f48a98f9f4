"""A figure that knows its data and records, and is never left open in pyplot."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from hidekit.figures.style import paper_style, plain, width
from hidekit.runs.record import describe
from hidekit.runs.run import Runs, as_records
from hidekit.runs.store import Record

SCREEN_WIDTH = 825  # CSS pixels. The picture has more, for sharp screens.
_SCREEN_DPI = 200
_ROOMY = 4.4  # Inches.


class Plot(Figure):
    """A matplotlib figure with the `data` that it shows and the `records` that they came from."""

    data: pd.DataFrame
    records: Sequence[Record]

    def png(self, dpi: int = _SCREEN_DPI) -> bytes:
        picture = io.BytesIO()
        with paper_style():
            self.savefig(picture, format="png", dpi=dpi)
        return picture.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": SCREEN_WIDTH}


class _Cell(Text):
    """Text in a grid, which gets smaller in a narrow figure so as to stay in its cell."""

    full_size: float

    def draw(self, renderer: Any) -> None:
        inches = self.get_figure(root=True).get_figwidth()  # type: ignore[union-attr]
        self.set_fontsize(self.full_size * min(1, inches / _ROOMY))
        super().draw(renderer)


def cell(ax: Axes, x: float, y: float, text: str, size: float, **style: Any) -> None:
    artist = _Cell(x, y, plain(text), va="center", clip_on=False, in_layout=False, **style)
    artist.full_size = size
    ax.add_artist(artist)


@contextmanager
def new_plot(
    data: pd.DataFrame, runs: Runs, height: float, columns: int = 1, **grid: Any
) -> Iterator[tuple[Plot, Any]]:
    """A row of axes to draw on, above a line that states scale, backbone and seeds."""
    with paper_style():
        plot = Plot(figsize=(width("neurips"), height))
        FigureCanvasAgg(plot)
        plot.data, plot.records = data, as_records(runs)
        if plot.records:
            plot.supxlabel(plain(describe(plot.records)), fontsize=6, color="0.35", wrap=True)
        yield plot, plot.subplots(1, columns, **grid)


def legend(target: Axes | Figure, entries: Mapping[str, Any], **options: Any) -> None:
    """Labels given outright, since matplotlib would drop one that starts with an underscore."""
    shown = target.legend(list(entries.values()), ["x"] * len(entries), **options)
    for text, label in zip(shown.get_texts(), entries, strict=True):
        text.set_text(plain(label))


def as_html(plot: Plot) -> str:
    encoded = base64.b64encode(plot.png()).decode()
    return f'<img alt="Accuracy plot" width="{SCREEN_WIDTH}" src="data:image/png;base64,{encoded}">'
