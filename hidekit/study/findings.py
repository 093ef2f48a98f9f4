"""Claims as questions: is there an effect, and is it the paper's?"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import isnan, nan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import t as student

from hidekit import figures
from hidekit.core.errors import check_choice, listing
from hidekit.figures import text
from hidekit.runs.comparing import LONE_RUN, TWO_RUNS, compare
from hidekit.runs.records import Runs, as_records, title
from hidekit.study.tables import paper_heading, protocols, theirs

YES, NO, UNCLEAR = "yes", "no", "too close to tell"
_FOR_TWO_RUNS = "for these two runs"
_MATCH_IN_WORDS = {
    "yes": "which matches the paper's {}",
    "not ruled out": "which does not rule out the paper's {}",
    "no, smaller": "short of the paper's {}",
    "no, larger": "beyond the paper's {}",
    "no, opposite": "where the paper says {}",
    "yes, in direction": "as in the paper",
    "not confirmed": "where the paper says {}",
}


class Finding(NamedTuple):
    """A `question` whose answer is yes if our `difference`, from `low` to `high`, is above zero."""

    question: str
    difference: float
    low: float
    high: float
    place: str = ""  # The backbone or stream, where a figure has several.
    paper: float = nan  # The paper's value of the same difference.
    paper_is_for: str = ""  # The data and backbone of that value, where they are not ours.
    claimed: bool = False  # Whether the paper answers yes, even if it gives no value.
    about: str = ""  # How far the interval reaches, as `compare` says.
    digits: int = 1

    @property
    def verdict(self) -> str:
        if self.low > 0:
            return YES
        return NO if self.high <= 0 else UNCLEAR

    @property
    def match(self) -> str:
        """Whether the interval holds the paper's value or, lacking one, has its direction."""
        if isnan(self.paper):
            directions = {YES: "yes, in direction", NO: "no, opposite", UNCLEAR: "not confirmed"}
            return directions[self.verdict] if self.claimed else ""
        if self.low <= self.paper <= self.high:
            return "not ruled out" if self.verdict == UNCLEAR else "yes"
        if self.verdict != UNCLEAR and self.difference * self.paper < 0:
            return "no, opposite"
        is_larger = (self.difference - self.paper) * self.paper > 0
        return "no, larger" if is_larger else "no, smaller"

    @property
    def ours(self) -> str:
        if self.low == self.high:
            return f"{self._signed(self.difference).removeprefix('+')} (no interval)"
        difference, low, high = map(self._signed, (self.difference, self.low, self.high))
        return f"{difference} ({low} to {high})"

    @property
    def theirs(self) -> str:
        if isnan(self.paper):
            return YES if self.claimed else ""
        return self._signed(self.paper)

    def _signed(self, value: float) -> str:
        return f"{value:+.{self.digits}f}".replace("-", "−")


class Findings(figures.TextTable):
    """A table of `rows`, above `caveats`. `figures.export` writes it as LaTeX and Markdown."""

    def __init__(self, rows: Iterable[Finding], runs: Runs, caveats: Iterable[str] = ()) -> None:
        self.rows, self.caveats = list(rows), list(dict.fromkeys(caveats))
        self.two_runs = {row.about for row in self.rows if row.about} == {TWO_RUNS}
        data = pd.DataFrame(self.rows, columns=Finding._fields).drop(columns="digits")
        data["verdict"] = [row.verdict for row in self.rows]
        data["match"] = [row.match for row in self.rows]
        super().__init__(self._table(), runs=runs, note=" ".join(self.caveats), data=data)

    @property
    def text(self) -> str:
        """As Markdown. With no row, it is the caveats alone."""
        return self.markdown() if self.rows else text.markdown(self.note)

    def __repr__(self) -> str:
        return self.text

    def plot(self, label: str = "Difference") -> Any:
        """Each difference with its interval, beside the paper's; and a panel for each place."""
        reach = f", {_FOR_TWO_RUNS}" if self.two_runs else ""
        label = f"{label} (points, 95% interval{reach})"
        elsewhere = self.data["paper_is_for"].map(lambda name: name and f" (paper: {name})")
        data = self.data.assign(place=(self.data["place"] + elsewhere).str.strip())
        return figures.difference_plot(data, self.records, y="question", col="place", label=label)

    def without(self, caveats: Collection[str]) -> "Findings":
        """The same, to stand under a figure that has stated its runs and these `caveats`."""
        return Findings(self.rows, (), [each for each in self.caveats if each not in caveats])

    def in_brief(self) -> str:
        """A Markdown list with an item for each question."""
        answers: dict[str, list[str]] = {}
        for row in self.rows:
            place = f"{text.markdown(row.place)}: " if row.place else ""
            paper = ", " + _MATCH_IN_WORDS[row.match].format(row.theirs) if row.match else ""
            answer = f"{place}**{row.verdict}** ({row.ours.split()[0]}{paper})."
            answers.setdefault(row.question, []).append(answer)
        items = (f"- {text.markdown(asked)} {' '.join(each)}" for asked, each in answers.items())
        return "\n".join(items)

    def _table(self) -> pd.DataFrame:
        heading = f"Verdict, {_FOR_TWO_RUNS}" if self.two_runs else "Verdict"
        cells: dict[str, list[str]] = {
            "Question": [f"{r.place}: {r.question}" if r.place else r.question for r in self.rows],
            "Ours (95% interval)": [row.ours for row in self.rows],
            heading: [self._verdict_cell(row) for row in self.rows],
        }
        if any(row.match for row in self.rows):
            cells["Paper"] = [row.theirs or "–" for row in self.rows]
            cells["Matches the paper?"] = [row.match or "–" for row in self.rows]
        return pd.DataFrame(cells, dtype=object)

    def _verdict_cell(self, row: Finding) -> str:
        if row.about == TWO_RUNS and not self.two_runs:
            return figures.Bold(f"{row.verdict}, {_FOR_TWO_RUNS}")
        return figures.Bold(row.verdict)


def combine(*parts: Findings | None) -> Findings | None:
    """One table of the findings among `parts`, or None if there are none."""
    found = [part for part in parts if part is not None]
    rows = dict.fromkeys(row for part in found for row in part.rows)
    records = [record for part in found for record in part.records]
    caveats = [caveat for part in found for caveat in part.caveats]
    return Findings(rows, records, caveats) if found else None


def judge(
    results: pd.DataFrame,
    claims: Mapping[str, Sequence[str]],
    *,
    paper: str | None = None,
    claimed: bool = False,
    between: str = "variant",
) -> Findings | None:
    """For each question, `hidekit.compare` of two variants of `Study.runs`, in points.

    A claim is the variant said to be better, the other one, and a metric if that is not FAA. One
    whose runs are missing is left out. `paper` is the number of a published table; `claimed` says
    that the paper answers yes. With `between="backbone"`, a claim names two backbones.
    """
    ran = results.dropna(subset="run")
    keys = [key for key in ("stream", "data", "backbone", "variant") if key in ran]
    check_choice("column to compare between", between, keys)
    keys = [key for key in keys if key != between]
    varied = [key for key in keys if ran[key].nunique() > 1 or key == "variant"]
    if "stream" in varied and "data" in varied:  # A stream's name says what its data is.
        varied.remove("data")

    rows, caveats = [], []
    for _, here in ran.groupby(keys, sort=False):
        place = ", ".join(_name(key, here[key].iloc[0]) for key in varied)
        for question, (better, worse, *named) in claims.items():
            a, b = here[here[between] == better], here[here[between] == worse]
            if a.empty or b.empty:
                continue
            metric = named[0] if named else "faa"
            ours = compare(a, b, metric)
            values = theirs(here, paper, metric).iloc[:, :1]
            gaps = (values.loc[a.index].mean() - values.loc[b.index].mean()).dropna()
            row = Finding(question, ours["difference"], ours["low"], ours["high"], place)
            if len(gaps):
                whose = gaps.index[0].removeprefix(paper_heading(metric)).strip(" ()")
                row = row._replace(paper=gaps.iloc[0], paper_is_for=whose)
                caveats += protocols(ran, paper)
                if whose:
                    ours_are_for = title(here["backbone"].iloc[0])
                    caveats.append(f"Beside {ours_are_for}, the paper's values are for {whose}.")
            if ours["about"] == LONE_RUN:
                caveats.append(f"Where one side has one seed, a verdict is about {LONE_RUN}.")
            rows.append(row._replace(claimed=claimed, about=ours["about"]))
    absent = {name for claim in claims.values() for name in claim[:2]} - set(ran[between])
    if absent:
        caveats.append(f"There is no run of {listing(sorted(absent))}.")
    return Findings(rows, ran, caveats) if rows else None


def _name(key: str, value: str) -> str:
    return title(value) if key in ("data", "backbone") else value


def judge_gains(gains: pd.DataFrame, runs: Runs, caveat: str = "") -> Findings | None:
    """`gains` has a row for each question, with a `difference` from `low` to `high`.

    It may have other columns of a `Finding`: `place`, `paper`, `claimed` and `digits`.
    """
    known = gains.filter(Finding._fields).assign(question=gains.index)
    if len({record["config"]["seed"] for record in as_records(runs)}) == 1 and "about" not in known:
        known["about"] = np.where(known["low"] == known["high"], "", TWO_RUNS)
    rows = [Finding(**row) for row in known.to_dict("records")]
    return Findings(rows, runs, [caveat] if caveat else []) if rows else None


def judge_tasks(
    differences: Mapping[Any, Any], runs: Runs, *, claimed: bool = False, over: str = "tasks"
) -> Findings | None:
    """For each question, the mean of its differences (one a task), with Student's interval.

    A key is a question, or a pair of a place and a question. `claimed` is as in `judge`, and
    `over` names what the differences are of, if not of tasks.
    """
    rows = []
    for key, given in differences.items():
        place, question = key if isinstance(key, tuple) else ("", key)
        values = pd.Series(given, dtype=float).dropna()
        if len(values) > 1:
            mean, half = values.mean(), student.ppf(0.975, len(values) - 1) * values.sem()
            row = Finding(question, mean, mean - half, mean + half, place, claimed=claimed)
            rows.append(row._replace(digits=2))
    caveat = f"An interval with two decimals is over the {over}, not over images."
    return Findings(rows, runs, [caveat]) if rows else None
