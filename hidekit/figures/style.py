"""Print sizes and colours. Of the user's matplotlib settings, only the font's family applies."""

import colorsys
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.colors import to_hex
from matplotlib.rcsetup import cycler

from hidekit.core.errors import check_choice
from hidekit.methods import METHODS

VENUES = {  # Inches: one column, and the full width of the text.
    "neurips": (5.5, 5.5),
    "iclr": (5.5, 5.5),
    "icml": (3.25, 6.75),
    "cvpr": (3.25, 6.875),
    "aaai": (3.3, 7.0),
    "ieee": (3.5, 7.16),
}

# Okabe and Ito's palette, then colours of Paul Tol's: both are designed for colour-blind readers.
PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"),
    *("#000000", "#882255", "#999933", "#332288"),
)
MARKERS = "os^Dv<>PX*"
_OF_METHODS = {
    name: method.colour for method in METHODS.values() for name in (method.name, method.title)
}
_RC: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 4,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "savefig.bbox": None,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "hidekit",
}
_drawing = threading.RLock()  # rcParams are global, and widgets draw from threads.


def use_paper_style() -> None:
    """From now on, draw at print size and in hidekit's colours."""
    with _drawing:
        matplotlib.rcParams.update(_RC)


def paper_style() -> Any:
    """The same within a `with` block, whatever theme is set, and with constrained layout."""
    return styled({"figure.constrained_layout.use": True})


def literal_style() -> Any:
    """For hidekit's own drawing, in which a name such as `$x$` is no formula."""
    return styled({"text.parse_math": False})


@contextmanager
def styled(changes: dict[Any, Any]) -> Iterator[None]:
    with _drawing:
        font = {key: matplotlib.rcParams[key] for key in ("font.family", "font.serif")}
        with matplotlib.style.context(["default", _RC | font | changes]):
            yield


def width(venue: str, full_width: bool = False) -> float:
    check_choice("venue", venue, VENUES)
    return VENUES[venue][full_width]


def palette(names: Iterable[Any], *, in_order: bool = False) -> dict[Any, str]:
    """A different colour for each name. A name keeps its own from figure to figure, if it is free.

    Classes take theirs `in_order`, so give all of a run's, whichever of them are drawn.
    """
    wanted = list(dict.fromkeys(names))
    colours: dict[Any, str] = {}
    for name in wanted:
        colour = _OF_METHODS.get(str(name).removesuffix(" (pinned)"))
        if colour and not in_order and colour not in colours.values():
            colours[name] = colour
    hues = (
        to_hex(colorsys.hls_to_rgb(0.618 * n % 1, (0.35, 0.5, 0.65)[n % 3], 0.7)) for n in count()
    )
    for name in (name for name in wanted if name not in colours):
        slot = 0 if in_order else zlib.crc32(str(name).encode()) % len(PALETTE)
        free = (c for c in PALETTE[slot:] + PALETTE[:slot] if c not in colours.values())
        colours[name] = next(free, None) or next(hues)
    return {name: colours[name] for name in wanted}


def markers(names: Iterable[Any]) -> dict[Any, str]:
    """Each round of markers starts one further on, so that every tenth name does not share one."""
    size = len(MARKERS)
    return {name: MARKERS[(n + n // size) % size] for n, name in enumerate(dict.fromkeys(names))}
