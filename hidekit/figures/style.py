"""Print sizes, colours, and text that stays text."""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.rcsetup import cycler

from hidekit.errors import check_choice
from hidekit.figures.names import TITLES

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
_SLOTS = {
    **{
        "hide": 0,
        "hide-prompt": 0,
        "wtp+tii+tap+cr": 0,
        "tii": 0,
        "naive": 1,
        "keys": 1,
        "wtp+tii+tap": 2,
    },
    **{"wtp": 3, "wtp+tap": 4, "wtp+tii": 5},
    **{"wtp+cr": 6, "wtp+tap+cr": 14, "wtp+tii+cr": 13},
    **{"ncm": 7, "lda": 8, "ranpac-frozen": 9},
    **{"l2p": 11, "dualprompt": 12, "sprompt": 25, "sprompt++": 23, "coda": 24},
    **{"ranpac": 19, "slca": 15, "finetune": 17, "joint": 16, "apg": 28},
}
_SLOTS |= {TITLES[name].lower(): slot for name, slot in _SLOTS.items() if name in TITLES}
_RC: dict[Any, Any] = {
    "font.family": "DejaVu Sans",
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "lines.markersize": 3,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=PALETTE),
    "figure.constrained_layout.use": True,
    "savefig.bbox": None,
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "hidekit",
}
_drawing = threading.RLock()  # rcParams are global, and widgets draw from threads.


@contextmanager
def paper_style() -> Iterator[None]:
    """Draw at print size, in hidekit's fonts and colours."""
    with _drawing, matplotlib.rc_context(_RC):
        yield


def width(venue: str, full_width: bool = False) -> float:
    check_choice("venue", venue, VENUES)
    return VENUES[venue][full_width]


def look(name: str) -> dict[str, Any]:
    """The colour and marker of a method or variant: the same in every figure."""
    name = name.lower()
    return nth_look(_SLOTS.get(name, zlib.crc32(name.encode()) % len(PALETTE) ** 2))


def nth_look(index: int) -> dict[str, Any]:
    """A hundred different pairs of colour and marker."""
    turn, slot = divmod(index, len(PALETTE))
    return {"color": PALETTE[slot], "marker": MARKERS[(slot + turn) % len(MARKERS)]}


def plain(text: object) -> str:
    """A name that matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")
