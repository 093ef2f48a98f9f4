"""Dots with intervals and printed values: of accuracies, and of differences between them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy.stats import t as student

from hidekit.core.errors import HidekitError
from hidekit.figures.canvas import Plot, new_plot, wrapped
from hidekit.figures.style import PALETTE, literal_style, palette
from hidekit.runs.records import Runs, as_records, title

_NOT_SHARES = ("ffm", "bwt")  # Differences of accuracies, which no count of images bounds.
_ALONE: dict[str, Any] = {"marker": "o"}
_BATCHED: dict[str, Any] = {"marker": "X", "markersize": 5.5, "markeredgewidth": 0}
_PAPER: dict[str, Any] = {"marker": "D", "markerfacecolor": "none", "markeredgewidth": 0.8}


def estimates(
    results: pd.DataFrame, metric: str = "faa", by: Sequence[str] = ("variant", "backbone")
) -> pd.DataFrame:
    """The mean `value` of a metric in each group of runs, in a 95% interval from `low` to `high`.

    `results` has a row for each `run`. The interval covers the draw of test images and, with
    several seeds, their spread. That of forgetting covers only the seeds.
    """
    _require(results, "run", *by)
    rows = []
    for names, group in results.dropna(subset="run").groupby(list(by), sort=False):
        records = as_records(group)
        values = pd.Series([record[metric] for record in records], dtype=float)
        halves = []
        if metric not in _NOT_SHARES:
            images = records[0]["n_test"] + 4  # Two more right and wrong (Agresti and Coull, 1998).
            share = (values.mean() * records[0]["n_test"] + 200) / images
            halves.append(1.96 * np.sqrt(share * (100 - share) / images))
        if len(values) > 1:
            halves.append(student.ppf(0.975, len(values) - 1) * values.sem())
        half = np.linalg.norm(halves) if halves else np.nan
        low, high = values.mean() - half, values.mean() + half
        if metric not in _NOT_SHARES:
            low, high = max(low, 0), min(high, 100)
        rows.append([*names, values.mean(), low, high])
    return pd.DataFrame(rows, columns=[*by, "value", "low", "high"])


def dots(
    frame: pd.DataFrame,
    ax: Axes,
    *,
    x: str = "value",
    y: str = "variant",
    hue: str | None = None,
    order: Sequence[Any] | None = None,
    number: str = "{:.1f}",
) -> None:
    """A dot for each row of `frame`, with its value printed beside the panel.

    The largest stands on top, unless an `order` of names is given. These columns are drawn where
    they exist: `low` and `high` as an interval, `paper` as a hollow mark, and `depends_on_batch`
    as a cross in place of the dot.
    """
    _require(frame, x, y)
    names = ranked(frame, x, y) if order is None else list(order)
    rows = frame[frame[y].isin(names)].reset_index(drop=True)
    if rows.duplicated([y, hue] if hue else [y]).any():
        raise HidekitError(f"Several rows have the same {y!r}; figures.estimates averages seeds.")
    places = rows[y].astype(object).map(names.index).astype(float)
    colours = palette(rows[hue], in_order=True) if hue else {}
    if hue:
        places += (rows[hue].factorize()[0] - (len(colours) - 1) / 2) * 0.8 / len(colours)
    with literal_style():
        for place, row in zip(places, rows.to_dict("records"), strict=True):
            _draw_row(row, x, place, ax, colours[row[hue]] if hue else None, number)
        _legend_entries(rows, ax, colours)
        ax.set_yticks(range(len(names)), [wrapped(str(name)) for name in names])
        ax.set_ylim(len(names) - 0.5, -0.5)
        ax.tick_params(axis="y", length=0)
        ax.grid(axis="y", color="0.92", linewidth=0.5)
        ax.set_axisbelow(True)
        ax.spines["left"].set_visible(False)
        ax.margins(x=0.08)


def differences(
    frame: pd.DataFrame, ax: Axes, *, x: str = "difference", y: str = "variant", **options: Any
) -> None:
    """`dots` of signed differences, in the order of `frame`, around a line at zero."""
    _require(frame, x, y)
    usual: dict[str, Any] = {"order": frame[y].unique(), "number": "{:+.1f}"}
    dots(frame, ax, x=x, y=y, **usual | options)
    ax.axvline(0, color="0.3", linewidth=0.6, zorder=1)


def dot_plot(
    frame: pd.DataFrame,
    runs: Runs = (),
    *,
    x: str = "value",
    y: str = "variant",
    col: str | None = None,
    label: str = "Final accuracy (%, 95% interval)",
    **options: Any,
) -> Plot:
    """A whole figure of `dots`, with a panel for each value of the column `col`."""
    _require(frame, x, y)
    options.setdefault("order", ranked(frame, x, y, col))
    return _panels(partial(dots, x=x, y=y, **options), frame, runs, col, label, options)


def difference_plot(
    frame: pd.DataFrame,
    runs: Runs = (),
    *,
    x: str = "difference",
    y: str = "variant",
    col: str | None = None,
    label: str = "Difference (points, 95% interval)",
    **options: Any,
) -> Plot:
    """A whole figure of `differences`, with a panel for each value of the column `col`."""
    _require(frame, x, y)
    options.setdefault("order", frame[y].unique())
    return _panels(partial(differences, x=x, y=y, **options), frame, runs, col, label, options)


def _panels(
    draw: Callable[[pd.DataFrame, Axes], None],
    frame: pd.DataFrame,
    runs: Runs,
    col: str | None,
    label: str,
    options: dict[str, Any],
) -> Plot:
    panels = list(frame.groupby(col, sort=False)) if col else [("", frame)]
    lines = max(len(wrapped(str(name)).splitlines()) for name in options["order"])
    if options.get("hue"):
        lines = max(lines, frame[options["hue"]].nunique())
    label = wrapped(label, 64 // max(len(panels), 2) + 2)
    margins = 1.1 + 0.13 * len(label.splitlines())  # Inches, for the legend, titles and footer.
    height = margins + len(options["order"]) * (0.04 + 0.115 * lines)
    with new_plot(frame, runs, height, len(panels), sharex=True, sharey=True) as (plot, axes):
        for ax, (name, rows) in zip(axes, panels, strict=True):
            draw(rows, ax)
            ax.set(title=_title(name), xlabel=label)
    return plot


def _draw_row(
    row: dict[Any, Any], x: str, place: float, ax: Axes, hue: str | None, number: str
) -> None:
    if pd.notna(row.get("paper")):
        ax.plot(row["paper"], place, color=hue or "0.2", linestyle="none", **_PAPER)
    if pd.isna(row[x]):
        return
    batched = row.get("depends_on_batch") is True
    colour = hue or PALETTE[1 if batched else 0]
    if pd.notna(row.get("low")):
        ax.plot([row["low"], row["high"]], [place, place], color=colour, linewidth=1)
    ax.plot(row[x], place, color=colour, linestyle="none", **(_BATCHED if batched else _ALONE))
    ax.annotate(
        number.format(row[x]).replace("-", "−"),
        xy=(1, place),
        xycoords=ax.get_yaxis_transform(),
        xytext=(3, 0),
        textcoords="offset points",
        verticalalignment="center_baseline",
        size=7,
        color=hue or "black",
    )


def _legend_entries(rows: pd.DataFrame, ax: Axes, colours: dict[Any, str]) -> None:
    """Empty lines that name each colour, and each mark if there are several kinds."""
    entries = {_title(name): (_ALONE, colour) for name, colour in colours.items()}
    has_paper = "paper" in rows and rows["paper"].notna().any()
    batched = rows.reindex(columns=["depends_on_batch"])["depends_on_batch"].eq(True)
    if not colours and (has_paper or batched.any()) and not batched.all():
        entries["Each image alone" if batched.any() else "Ours"] = _ALONE, PALETTE[0]
    if batched.any():
        entries["Depends on the test batch"] = _BATCHED, "0.2" if colours else PALETTE[1]
    if has_paper:
        entries["Paper"] = _PAPER, "0.2"
    for label, (mark, colour) in entries.items():
        ax.plot([], [], linestyle="none", label=label, color=colour, **mark)


def ranked(
    frame: pd.DataFrame, x: str, y: str, col: str | None = None, *, ascending: bool = False
) -> list[Any]:
    """The names in `y` by their mean in the fullest panels, so none gains by missing a hard one."""
    values = frame[x]
    if col:
        sizes = frame.groupby(col)[y].transform("nunique")
        values = values.where(sizes == sizes.max())
    means = values.groupby(frame[y], sort=False).mean()
    return list(means.sort_values(ascending=ascending, kind="stable").index)


def _title(name: object) -> str:
    """A backbone or data set as papers spell it. Other text, such as "TII / keys", is no path."""
    return str(name) if " " in str(name) else title(str(name))


def _require(frame: pd.DataFrame, *columns: str) -> None:
    if not set(columns) <= set(getattr(frame, "columns", ())) or frame.empty:
        raise HidekitError(f"Expected a data frame with rows, and columns {', '.join(columns)}.")
