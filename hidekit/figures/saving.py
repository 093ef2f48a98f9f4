"""Writing a figure or a table for a paper, with its data and records beside it."""

import base64
import copy
import io
import json
from pathlib import Path
from typing import Any

import pandas as pd
from fontTools import subset
from fontTools.ttLib import TTFont
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from hidekit.core import files
from hidekit.core.errors import HidekitError
from hidekit.figures.canvas import Plot
from hidekit.figures.style import styled, width
from hidekit.figures.tables import TextTable
from hidekit.runs.records import Record, Runs, as_records, portable

_SUFFIXES = (".pdf", ".svg", ".png", ".tex", ".md", ".csv")
_BULKY = ("probes", "losses", "correct", "routed")


def export(
    item: Any,
    path: str | Path,
    *,
    venue: str = "neurips",
    full_width: bool = False,
    data: pd.DataFrame | None = None,
    runs: Runs = (),
    footer: bool = True,
    maths: bool = False,
) -> list[Path]:
    """Write a figure as PDF, SVG and PNG at `venue`'s column width, or a table, findings or a data
    frame as LaTeX and Markdown; and its data as CSV and its records as JSON. Returns the files.

    hidekit's figures carry their `data` and `runs`; give them for a figure of your own. With
    `maths`, text between dollar signs in names is a formula.
    """
    inches = width(venue, full_width)
    if isinstance(item, pd.DataFrame):
        item = TextTable(item if item.index.names == [None] else item.reset_index())
    if isinstance(item, TextTable):
        if item.cells.empty:
            raise HidekitError("This table has no results to export.")
        latex, markdown = item.latex(inches, maths, footer), item.markdown(footer)
        contents = {".tex": latex.encode(), ".md": markdown.encode()}
    elif isinstance(figure := getattr(item, "figure", None), Figure):
        contents = _render(figure, inches, footer, maths)
    else:
        raise HidekitError(f"Expected a figure, a table or findings, not a {type(item).__name__}.")
    data = getattr(item, "data", None) if data is None else data
    if data is not None:
        contents[".csv"] = files.csv(data.drop(columns="run") if "run" in data else data)
    if records := as_records(runs) or getattr(item, "records", None):
        lines = ",\n".join(dict.fromkeys(map(_brief, records)))
        contents[".records.json"] = f"[\n{lines}\n]\n".encode()

    path = Path(path).expanduser()
    stem = path.stem if path.suffix in _SUFFIXES else path.name
    for suffix, content in contents.items():
        files.write_atomically(path.with_name(stem + suffix), content)
    return [path.with_name(stem + suffix) for suffix in contents]


def _brief(record: Record) -> str:
    """A record as JSON, without local paths and bulky parts."""
    kept = {key: value for key, value in portable(record).items() if key not in _BULKY}
    return json.dumps(kept | {"probes": {}})


def _render(shown: Figure, inches: float, footer: bool, maths: bool) -> dict[str, bytes]:
    figure, contents = copy.deepcopy(shown) if isinstance(shown, Plot) else shown, {}
    size, engine = figure.get_size_inches(), figure.get_layout_engine()
    undated = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
    with styled({}):
        try:
            if isinstance(figure, Plot):
                _arrange(figure, inches, footer, maths)
            elif engine is None and not figure.findobj(lambda a: hasattr(a, "_colorbar")):
                figure.set_layout_engine("constrained")
            box = _fit(figure, inches)
            for kind, metadata in undated.items():
                file = io.BytesIO()
                figure.savefig(file, format=kind, dpi=300, bbox_inches=box, metadata=metadata)
                contents[f".{kind}"] = file.getvalue()
            contents[".svg"] = _embed_fonts(contents[".svg"], figure)
        finally:
            figure.set_size_inches(*size)
            if engine is None:
                figure.set_layout_engine("none")
    return contents


def _arrange(plot: Plot, inches: float, footer: bool, maths: bool) -> None:
    FigureCanvasAgg(plot)
    with styled({"text.parse_math": maths}):
        plot.fit(inches)
    for text in plot.findobj(Text):
        text.set_parse_math(text.get_parse_math() or maths)
        if text.get_gid() == "footer" and not footer:
            text.set_text("")


def _fit(figure: Figure, inches: float) -> Bbox:
    """Resize `figure` until all that it draws is `inches` wide, and return the box around that.

    Text keeps its size. If some text is itself too wide, the box is wider rather than cropped.
    """
    old_width, old_height = figure.get_size_inches()
    canvas, height = inches, old_height * max(inches / old_width, 0.8)
    for _ in range(8):
        figure.set_size_inches(canvas, height)
        figure.draw_without_rendering()
        box = Bbox.union([figure.get_tightbbox(), Bbox.from_bounds(0, 0, canvas, height)])
        if box.width < inches + 0.002:
            break
        canvas = max(canvas - (box.width - inches), inches / 2)
    return Bbox.from_bounds(box.x0, box.y0, max(box.width, inches), box.height)


def _embed_fonts(svg: bytes, figure: Figure) -> bytes:
    """Add the glyphs in use as TrueType, so that text stays text and needs no installed font."""
    characters, faces = "".join(set(svg.decode())), []
    files_used = set()
    for text in figure.findobj(Text):
        for family in text.get_fontfamily():
            style, weight = text.get_fontstyle(), text.get_fontweight()
            files_used.add(findfont(FontProperties(family=[family], style=style, weight=weight)))
    for file in sorted(files_used):
        face = getattr(file, "face_index", 0)  # Of a collection, as CJK fonts often are.
        font, content = TTFont(file, recalcTimestamp=False, fontNumber=face), io.BytesIO()
        subsetter = subset.Subsetter(subset.Options(hinting=False, drop_tables=["FFTM", "MATH"]))
        subsetter.populate(text=characters)
        subsetter.subset(font)
        font.save(content)
        faces.append(
            f"@font-face{{font-family:'{get_font(file).family_name}';"
            f"font-weight:{font['OS/2'].usWeightClass};"
            f"font-style:{'italic' if font['post'].italicAngle else 'normal'};"
            f"src:url(data:font/ttf;base64,{base64.b64encode(content.getvalue()).decode()})}}"
        )
    return svg.replace(b"</style>", "".join(faces).encode() + b"</style>", 1)
