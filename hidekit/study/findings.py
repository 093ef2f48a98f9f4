"""Claims as questions, each with the paper's value, ours with its 95% interval, and a verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from hidekit.core.errors import listing
from hidekit.figures import text
from hidekit.runs.comparing import compare
from hidekit.runs.records import Runs, as_records, describe, title
from hidekit.study.tables import protocols, theirs

Row = tuple[str, str, float, float, float]  # The question, the paper's value, ours, low and high.


@dataclass(frozen=True)
class Findings:
    """Text that a notebook shows as Markdown."""

    text: str

    def __repr__(self) -> str:
        return self.text

    def _repr_markdown_(self) -> str:
        return self.text


def verdicts(rows: Iterable[Row], runs: Runs, note: str = "", digits: int = 1) -> Findings | None:
    cells = [["Question", "Paper", "Ours (95% interval)", "Verdict"]]
    for question, paper, value, low, high in rows:
        word = "yes" if low > 0 else "no" if high < 0 else "too close to tell"
        ours = "{:+.{n}f} ({:+.{n}f} to {:+.{n}f})".format(value, low, high, n=digits)
        cells.append([text.markdown(question), paper or "–", ours, f"**{word}**"])
    about = cells[1:] and f"{describe(as_records(runs))}. {note}"
    return Findings(text.markdown_table(cells, 1, about)) if about else None


def judge(
    results: pd.DataFrame, claims: Mapping[str, Sequence[str]], *, paper: str | None = None
) -> Findings | None:
    """For each question, `hidekit.compare` of two variants of `Study.runs`, in points.

    A claim is the variant said to be better, the other one, and a metric if that is not FAA.
    One whose runs are missing is left out. `paper` is the number of a published table.
    """
    keys = [key for key in ("stream", "data", "backbone") if key in results]
    ran, rows, whose = results.dropna(subset="run"), list[Any](), dict[str, None]()
    varied = [key for key in keys if ran[key].nunique() > 1]
    varied = ["stream"] if "stream" in varied else varied
    for _, here in ran.groupby(keys, sort=False):
        where = "".join(f"{title(here[key].iloc[0])}: " for key in varied)
        for question, (better, worse, *named) in claims.items():
            a, b = (here[here["variant"] == name] for name in (better, worse))
            if len(a) and len(b):
                values = theirs(here, paper, metric := named[0] if named else "faa").iloc[:, :1]
                gap = (values.loc[a.index].mean() - values.loc[b.index].mean()).dropna()
                whose |= dict.fromkeys(gap.index)
                ours = compare(a, b, metric)[["difference", "low", "high"]]
                rows.append((where + question, "".join(f"{v:+.1f}" for v in gap), *ours))
    note = "".join(f"{name}. " for name in whose if "(" in name) + protocols(ran, paper)
    lacking = {name for claim in claims.values() for name in claim[:2]} - {*results["variant"]}
    unknown = f" There is no variant {listing(sorted(lacking))}." if lacking else ""
    return verdicts(rows, ran, note * bool(whose) + unknown)


def judge_gains(gains: pd.DataFrame, runs: Runs) -> Findings | None:
    """`gains` has a row for each question, with a `difference` from `low` to `high`."""
    return verdicts(((r.Index, "", r.difference, r.low, r.high) for r in gains.itertuples()), runs)


def judge_tasks(differences: Mapping[str, Any], runs: Runs) -> Findings | None:
    """For each question, the mean of its differences (one a task), with Student's interval."""
    rows = []
    for question, given in differences.items():
        if len(values := pd.Series(given, dtype=float).dropna()) > 1:
            half = student.ppf(0.975, len(values) - 1) * values.std() / np.sqrt(len(values))
            rows.append((question, "", mean := values.mean(), mean - half, mean + half))
    return verdicts(rows, runs, "The interval is over tasks.", digits=2)
