import json
from statistics import fmean, stdev

import numpy as np
import pytest
from helpers import METHODS, MODULES, ROOT, SHARED, needs_shared

import hidekit
from hidekit import HidekitError
from hidekit.config import Config, configure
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
    assert {file.name for file in files} == {file.name for file in ROOT.glob("figures/*-laptop.*")}
    not_drawn = set(study.names) - {file.name.split("-laptop")[0] for file in files}
    assert not_drawn == {f"table{n}" for n in (2, 8, "3-grid", "4-grid", "7-grid", "-a2", "-a4")}
    for file in files:
        committed = ROOT / "figures" / file.name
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


def test_the_plan_at_paper_scale_has_every_cell_of_the_papers_tables(no_runs):
    runs = [dict(p.split("=") for p in run.split()) for run in Study("paper").plan()["run"]]
    planned = {configure(**settings).key() for settings in runs}
    cells = published().query("paper == 'hide' and table in ['1', '2', '8']")
    assert cells.groupby(["benchmark", "backbone", "method"]).ngroups == 50 + 25 + 10
    for data, backbone, method in cells[["benchmark", "backbone", "method"]].to_numpy():
        for seed in range(3):
            config = configure("paper", data=data, backbone=backbone, method=method, seed=seed)
            assert config.key() in planned
    rates = {(r.get("lr"), r.get("schedule")) for r in runs if r.get("method") == "coda"}
    assert rates == {(None, None), (None, "constant"), ("0.005", "constant")}


@pytest.mark.parametrize("name", [*"12568", "3-grid", "4-grid", "7-grid"])
def test_a_published_value_stands_beside_ours_and_never_in_its_place(no_runs, monkeypatch, name):
    monkeypatch.setattr(Study, "reproduce", lambda *_: None)
    table = Study("paper").show(f"table{name}")
    theirs = table.data.filter(regex="paper|report|reproduced").to_numpy().ravel()
    rows = published().query(f"paper == 'hide' and table == '{name[0]}' and metric == 'faa'")
    assert sorted(theirs[~np.isnan(theirs)]) == sorted(rows["value"])
    assert table.markdown().count("not run") == table.mean.size


@pytest.mark.parametrize("number", ["A2", "A4", "A5"])
def test_the_supplements_values_stand_beside_ours(no_runs, monkeypatch, number):
    monkeypatch.setattr(Study, "reproduce", lambda *_: None)
    table = Study("paper").show(f"table-{number.lower()}")
    theirs = table.data.filter(like="paper").to_numpy().ravel()
    rows = published().query("table == @number and backbone != 'tiny-imagenet'")
    assert sorted(theirs[~np.isnan(theirs)]) == sorted(
        rows.query("metric != 'forgetting'")["value"]
    )
    assert table.markdown().count("not run") == table.mean.size


def test_a_small_scale_runs_the_rest_of_the_grid_only_if_asked(no_runs):
    assert Study("laptop").plan("table8").empty
    assert len(Study("laptop", whole_grid=True).plan("table8")) == 10
    assert "Not run at laptop scale" in Study("laptop").findings("table8").text
    with pytest.raises(HidekitError, match="only at laptop scale"):
        Study("demo").plan("tuning")


def test_each_laptop_rate_is_the_best_of_three_on_validation_images(no_runs):
    tried = {}
    for record in Study("laptop").records("tuning"):
        assert record["config"]["split"] == "validation"
        config = Config(**record["config"])
        tried.setdefault((config.method, config.module), {})[config.lr] = record["faa"]
    trained = {method for method in METHODS if configure(method=method).trains}
    assert trained - {m for m, _ in tried} == {"naive", "sprompt", "hide+"}  # They share others'.
    assert {module for _, module in tried} == {"prefix", *MODULES}
    assert {len(faa) for faa in tried.values()} == {3}
    del tried["hide", "prefix"]  # It keeps the rate of its ablations; see docs/settings.md.
    for (method, module), faa in tried.items():
        assert faa[configure("laptop", method=method, module=module).lr] >= max(faa.values()) - 1


def test_the_comparisons_run_on_a_users_own_data(tiny):
    study, names = Study(**tiny), ("fig2", "table1", "table6", "old-prompts", "leakage")
    assert "one head beats a head for each task" in study.findings(*names).text
    table = study.show("table1")
    coda = hidekit.run(**tiny, method="coda")
    assert table.mean.loc[("vit", "CODA-Prompt"), "FAA"] == coda.faa
    assert set(study.show("fig2").data["panel"]) == set("acde")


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
