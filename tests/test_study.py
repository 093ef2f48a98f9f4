import json
from statistics import fmean, stdev

import pytest
from helpers import ROOT, SHARED, needs_shared

from hidekit import HidekitError
from hidekit.runs.engine import Job
from hidekit.study import Study, published
from hidekit.study.findings import verdict


@pytest.fixture
def no_runs(monkeypatch):
    """Making a job is what reads data and weights."""
    monkeypatch.setattr(Job, "__init__", lambda *_: pytest.fail("a run was started"))


def test_the_committed_figures_are_those_of_the_committed_records(no_runs, tmp_path):
    study = Study("laptop")
    assert study.plan().empty
    files = study.export()
    assert {file.name.split("-laptop")[0] for file in files} == set(study.names)
    for file in files:
        committed = ROOT / "figures" / file.name
        assert committed.is_file()
        if file.suffix in (".csv", ".tex", ".md", ".json"):
            assert file.read_bytes() == committed.read_bytes(), "run: hidekit figures"


def test_table_3_is_the_mean_of_three_seeds_beside_the_papers_value(no_runs):
    table = Study("laptop").show("table3")
    faa = [r["faa"] for r in table.records if r["config"]["method"] == "naive"]
    assert len(faa) == 3
    assert f"| Naive | {fmean(faa):.2f} ± {stdev(faa):.2f} |" in table.markdown()
    assert table.data.filter(like="Paper").notna().all(axis=None)


def test_fresh_ignores_the_shipped_records(no_runs):
    plan = Study("laptop", fresh=True).plan("table3")
    assert plan["work"].value_counts().to_dict() == {"training": 9, "readout": 9}
    seconds = plan.groupby("work")["seconds"]
    assert seconds.min()["training"] > seconds.max()["readout"] > 0


def test_a_missing_run_is_shown_as_not_run(tiny, tmp_path):
    study = Study(**tiny)
    study.reproduce("accuracy")
    markdown = next(f for f in study.export("table7") if f.suffix == ".md").read_text()
    assert markdown.count("not run") == 6
    with pytest.raises(HidekitError, match="reproduce it first"):
        study.export("cka")
    study.save_records("records")
    (file,) = (tmp_path / "records").iterdir()
    assert json.loads(file.read_text())["config"]["backbone"] == "vit"


@pytest.mark.parametrize(
    ("gains", "word"),
    [([3, 4], "held"), ([-3, -4], "did not hold"), ([1.5, 1.5], "too"), ([9, -1], "too")],
)
def test_a_verdict_follows_the_numbers(gains, word):
    worse = [{"faa": 50, "n_test": 2500}] * 2
    better = [{"faa": 50 + gain, "n_test": 2500} for gain in gains]
    assert f"standard error of 1.0: **{word}" in verdict(better, worse)


@needs_shared
def test_the_published_values_are_the_papers():
    rows = (SHARED / "papers" / "published.csv").read_text().splitlines()
    assert (ROOT / "data" / "published.csv").read_text().splitlines() == rows
    assert len(published()) == len(rows) - 1
