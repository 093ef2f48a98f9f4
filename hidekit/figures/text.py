"""Names such as `a_b & 50% $x$` or `=1+1` written so that each format shows them as text."""

import json
import re
from collections.abc import Sequence

import pandas as pd

from hidekit.runs.store import Record, portable

_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After \\ or \midrule, a bracket or a star would be read as an argument.
    "*": "{*}",
    "\n": " ",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
    "·": r"$\cdot$",
    "–": "--",
}


def latex(text: object) -> str:
    return str(text).translate(str.maketrans(_LATEX))


def markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", str(text)).replace("\n", " ")


def csv(frame: pd.DataFrame) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{cell}" if formula else cell

    safe = frame.map(inert).rename(columns=inert)
    return safe.to_csv(index=False, lineterminator="\n", float_format="%.6g").encode()


def records_json(records: Sequence[Record]) -> bytes:
    """One record a line, without the probes' arrays: the CSV holds those that were drawn."""
    lines = dict.fromkeys(json.dumps(portable(record) | {"probes": {}}) for record in records)
    return ("[\n" + ",\n".join(lines) + "\n]\n").encode()
