"""The two papers' claims in one table: for each image alone, and as their code evaluates."""

from collections.abc import Callable

import pandas as pd

from hidekit import figures, probes
from hidekit.methods.presets import Values
from hidekit.runs.run import Run
from hidekit.study.definitions import SMALL_SCALES, Drawn, Figure, figure
from hidekit.study.findings import Finding, Findings, combine, judge
from hidekit.study.gap import ON_BATCH, published_record
from hidekit.study.grid import Grid
from hidekit.study.library import has_answers
from hidekit.study.scope import Scope

_TABLES = ("table1", "table3", "table7", "table-a2", "table-a5")


def as_published(results: pd.DataFrame) -> pd.DataFrame:
    """The rows of `results` whose accuracy as published is known, with that as their FAA."""
    runs = results["run"].map(_as_published)
    known = results.assign(run=runs).dropna(subset="run")
    return known.assign(faa=[run.faa for run in known["run"]])


def _as_published(run: Run) -> Run | None:
    if run.config.method == "coda":  # Its published code predicts each image alone.
        return run
    if has_answers(run.record, [probes.as_published]):
        return Run(run.folder, published_record(run))
    return None


def _both_ways(results: pd.DataFrame, judged: Callable[[pd.DataFrame], Findings | None]) -> Drawn:
    """Each gain for an image alone, beside the same gain as published."""
    alone, published = judged(results), judged(as_published(results))
    if alone is None or published is None:
        return None, None
    gains = pd.concat([alone.data, published.data], keys=[False, True])
    gains = gains.rename_axis(["depends_on_batch", None]).reset_index(0).reset_index(drop=True)
    gains["evaluation"] = gains["depends_on_batch"].map({False: "Alone", True: "As published"})
    gains["paper"] = gains["paper"].where(gains["depends_on_batch"])
    label = "Gain in final accuracy (points, 95% interval, for these two runs)"
    plot = figures.difference_plot(
        gains, results, y="question", col="place", hue="evaluation", label=label
    )
    rows = [row._replace(question=f"{row.question} (As published.)") for row in published.rows]
    return plot, Findings(rows, results, [ON_BATCH])


@figure("table3-published", optional_at=SMALL_SCALES)
def table3_published(study: Scope) -> Figure:
    table, draw_table = study.figure("table3")

    def draw(results: pd.DataFrame) -> Drawn:
        return _both_ways(results, lambda rows: draw_table(rows)[1])

    return Figure(Grid(table.variants, probes=[probes.as_published], **table.axes), draw)


@figure("cr-forms", optional_at=SMALL_SCALES)
def cr_forms(study: Scope) -> Figure:
    """CR has three forms, and any of them might be the one behind Table 3's gain on DINO-1K."""
    forms: dict[str, Values] = {
        "CR on class means": {"cr_form": "code"},
        "CR on centroids": {"cr_form": "centroids"},
        "CR as in Eq. 9": {"cr_form": "paper"},
    }
    questions = {f"Does {form} help?": (form, "No CR") for form in forms}
    grid = Grid(
        {"No CR": {"cr_weight": 0}} | forms,
        method="hide",
        backbone=study.backbones("dino-1k", also=["dino-1k"])[-1],
        seed=study.seeds,
        probes=[probes.as_published],
    )

    def draw(results: pd.DataFrame) -> Drawn:
        return _both_ways(results, lambda rows: judge(rows, questions, claimed=True))

    return Figure(grid, draw)


@figure("claims", scales=["overnight", "paper"], optional_at=["overnight"])
def claims(study: Scope) -> Figure:
    """Every difference that has a value in the papers' main tables."""
    tables = {name: study.figure(name) for name in _TABLES}
    variants, places = {}, {}
    for name, table in tables.items():
        for number, (labels, settings) in enumerate(table.grid.points()):
            key = f"{labels['variant']} (run {number + 1} of {name})"
            variants[key], places[key] = settings, labels | {"table": name}

    def draw(results: pd.DataFrame) -> Drawn:
        rows = []
        labelled = [row | places[row["variant"]] for row in results.to_dict("records")]
        for name, table in tables.items():
            here = pd.DataFrame([row for row in labelled if row["table"] == name])
            if here.empty:
                continue
            found = _claims_of(name, table, here)
            published = _claims_of(name, table, as_published(here))
            rows += [_row(name, finding, published.get(key)) for key, finding in found.items()]
        note = f"Differences in points, with 95% intervals for these two runs. {ON_BATCH}"
        return figures.TextTable(pd.DataFrame(rows), labels=2, runs=results, note=note), None

    return Figure(Grid(variants), draw)


def _claims_of(name: str, table: Figure, results: pd.DataFrame) -> dict[tuple[str, str], Finding]:
    """The findings that the paper has a value for, by place and question."""
    if results.empty:
        return {}
    findings = table.draw(results)[1]
    if name == "table1":
        loss = {"Is accuracy lower with DINO-1K than with Sup-21K?": ("sup-21k", "dino-1k")}
        findings = combine(judge(results, loss, between="backbone", paper="1"), findings)
    rows = findings.rows if findings else []
    return {(row.place, row.question): row for row in rows if pd.notna(row.paper)}


def _row(table: str, alone: Finding, published: Finding | None) -> dict[str, str]:
    return {
        "Table": table.removeprefix("table").lstrip("-").upper(),
        "Claim": f"{alone.place}: {alone.question}" if alone.place else alone.question,
        "Paper": alone.theirs,
        "Each image alone": alone.ours,
        "As published": published.ours if published else "–",
        "Holds for an image alone?": figures.Bold(alone.verdict),
        "At the paper's size?": alone.match,
    }
