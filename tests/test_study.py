import json
import re
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from helpers import METHODS, ROOT, SHARED, needs_shared, write_backbone, write_class
from IPython.core.interactiveshell import InteractiveShell

import hidekit
from hidekit import HidekitError, figures, probes
from hidekit.backbone.weights import SHAPES
from hidekit.core import downloads
from hidekit.runs.config import configure
from hidekit.runs.engine import Job
from hidekit.runs.records import config_of
from hidekit.runs.sweep import METRICS
from hidekit.study import Grid, NotRecorded, Study, judge, published, recorded, tabulate
from hidekit.study.definitions import DEFINITIONS
from hidekit.study.findings import Finding
from hidekit.study.library import Library


class NearestHead(hidekit.HiDe):
    def head(self, classes):
        return lambda features: -torch.cdist(features.double(), classes.means.double())


@pytest.fixture
def no_runs(monkeypatch):
    monkeypatch.setattr(Job, "finish", lambda *_: pytest.fail("a run was started"))
    with downloads.forbidden():
        yield


@pytest.fixture(scope="module")
def study_of_own_data(tiny, tmp_path_factory):
    return Study(**tiny, epochs=1, out=tmp_path_factory.mktemp("runs"))


def test_the_committed_figures_are_those_of_the_committed_records(no_runs):
    studies = Study("laptop"), Study("overnight")
    files = [file for study in studies for file in study.export()]
    committed = (f for study in studies for f in ROOT.glob(f"figures/*-{study.scale}.*"))
    drawn = {file.name: file for file in files}
    for file in committed:
        assert file.name in drawn
        if file.suffix == ".md":
            assert file.read_bytes() == drawn[file.name].read_bytes(), "hidekit figures"
    records = [record for study in studies for record in study.records()]
    records += Study("paper", recipe="standard").records("accuracy")
    assert {r["id"] for r in records} == {f.stem for f in ROOT.glob("data/records/*")}
    assert {config_of(record).keep_patches for record in records} == {1}


@pytest.mark.parametrize("scale", ["demo", "laptop", "overnight", "paper"])
def test_compared_methods_train_alike_on_whole_images(scale):
    configs = [configure(scale, method=method) for method in METHODS]
    assert {config.keep_patches for config in configs} == {1}
    recipes = {(c.epochs, c.batch_size) for c in configs if c.method_class.trains}
    assert scale == "paper" or len(recipes) == 1
    assert configure(scale, recipe="fast", head="trained").keep_patches == 1


def test_fresh_ignores_the_shipped_records(no_runs):
    assert Study("laptop").plan("table7").empty
    plan = Study("laptop", fresh=True).plan("table3")
    assert plan["work"].value_counts().to_dict() == {"training": 3, "readout": 3}
    seconds = plan.groupby("work")["seconds"]
    assert seconds.min()["training"] > seconds.max()["readout"] > 0


def test_a_missing_run_is_left_out_with_its_cost_and_the_call_that_makes_it(tiny, tmp_path, capsys):
    study = Study(**tiny)
    study.reproduce("accuracy")
    markdown = next(f for f in study.export("table7") if f.suffix == ".md").read_text()
    assert "| covariance |" in markdown
    assert "centroids" not in markdown.partition("\n\n")[0]
    said = capsys.readouterr().err
    assert re.search(r'lacks variance, centroids .*reproduce\("table7"\).*about \d+ s here', said)
    with pytest.raises(NotRecorded, match=r'reproduce\("cka"\)'):
        study.export("cka")
    study.save_records("records")
    (file,) = (tmp_path / "records").iterdir()
    assert json.loads(file.read_text())["config"]["backbone"] == "vit"


@pytest.mark.parametrize("scale", ["laptop", "overnight", "paper"])
def test_reading_never_trains(no_runs, scale):
    study = Study(scale, fresh=True)
    shown = study.draw("table3")
    assert shown.item is None
    assert 'study.reproduce("table3") makes those runs, in about' in shown.missing
    assert 'study.reproduce("fig4")' in study.findings("fig4").text
    assert study.read(["hide"]).empty
    for read in (lambda: study.show("table3"), study.recorded):
        with pytest.raises(NotRecorded, match="in about"):
            read()


def test_a_shipped_run_has_no_model_and_says_how_to_get_one(no_runs):
    run = recorded("laptop", head="trained")
    assert run.faa == Study("laptop").show("readouts").records[1]["faa"]
    call = r"hidekit.run\(scale='laptop', head='trained'\) makes it, in about"
    for use in (lambda: run.prompts, lambda: probes.embeddings(run, task=2)):
        with pytest.raises(NotRecorded, match=call):
            use()


def test_an_edited_cell_is_what_its_name_then_means(tiny):
    study = Study(**tiny | {"scale": "laptop"}, epochs=1)
    grid = Grid(["ncm", NearestHead])
    assert "NearestHead" in study.draw("table1", grid, lambda rows: (tabulate(rows), None)).missing
    assert len(study.plan("table1")) == 2
    study.reproduce("table1")
    assert study.show("table1").mean.index.tolist() == ["Nearest mean", "NearestHead"]
    assert len(study.records("table1")) == 2


def test_a_cells_figure_keeps_its_values_when_a_later_cell_reuses_their_names(no_runs):
    names = {"study": Study("laptop"), "Grid": Grid, "tabulate": tabulate, "SHOWN": ["ffm"]}
    exec("study.draw('mine', Grid(['hide']), lambda rows: (tabulate(rows, SHOWN), None))", names)
    names["SHOWN"] = ["caa"]
    assert names["study"].show("mine").mean.columns.tolist() == ["FFM"]


def test_a_setting_that_no_method_reads_is_warned_of(no_runs):
    with pytest.warns(UserWarning, match="cr_weight has no effect on l2p"):
        Study("laptop").runs(["l2p"], cr_weight=0.5)


def test_a_cell_that_failed_is_left_out_of_the_export(no_runs, tmp_path, capsys, monkeypatch):
    shell = InteractiveShell()
    monkeypatch.setattr("hidekit.study.keeping.get_ipython", lambda: shell)
    study = shell.user_ns["study"] = Study("laptop")
    for name in ("table3", "table7"):
        shell.run_cell(f"_ = study.draw({name!r})", cell_id=name)
    shell.run_cell("a_mistake\n_ = study.draw('table3')", cell_id="table3")
    study.save(tmp_path / "first")
    assert "table3 is left out: its cell failed" in capsys.readouterr().out
    assert {file.name.split("-")[0] for file in (tmp_path / "first").iterdir()} == {"table7"}
    assert "ensemble" not in study.summary().data
    shell.run_cell("_ = study.draw('table3')", cell_id="table3")
    study.save(tmp_path / "second")
    assert (tmp_path / "second" / "table3-laptop-findings.tex").is_file()


def test_the_toggles_are_all_16_settings_on_both_backbones():
    configs = [cell.config for cell in Study("overnight").cells("toggles")]
    parts = {(c.backbone, c.ensemble, c.cr_weight, c.router, c.head) for c in configs}
    both = ["sup-21k", "dino-1k"]
    assert parts == set(
        product(both, ["mean", "none"], [0.1, 0], ["tii", "keys"], ["tap", "trained"])
    )


@pytest.mark.parametrize("scale", ["demo", "laptop", "overnight", "paper"])
def test_a_figures_variants_are_different_runs_whatever_the_scales_defaults(scale):
    study = Study(scale)
    repeating = {"claims", "fig-a2", "gap"}  # Each shows one run in several places.
    for name, definition in DEFINITIONS.items():
        if scale in definition.scales and name not in repeating:
            points = study.figure(name).grid.points()
            runs = [study.configure(**settings).key() for _, settings in points]
            assert len(set(runs)) == len(runs), name


def test_the_papers_tables_have_every_cell_in_the_released_recipe(no_runs):
    study = Study("paper")
    planned = {cell.config.key() for cell in study.cells("table1", "table2", "table8")}
    cells = published().query("paper == 'hide' and table in ['1', '2', '8']")
    assert cells.groupby(["benchmark", "backbone", "method"]).ngroups == 50 + 25 + 10
    for data, backbone, method in cells[["benchmark", "backbone", "method"]].to_numpy():
        settings = {"data": data, "backbone": backbone, "method": method, "recipe": "released"}
        assert {configure("paper", **settings, seed=seed).key() for seed in range(3)} <= planned
    rates = {(cell.config.lr, cell.config.schedule) for cell in study.cells("table6")}
    assert rates == {(0.001, "quarter-cosine"), (0.001, "constant"), (0.005, "constant")}


@pytest.mark.parametrize("name", [*"12568", "3-grid", "4-grid", "7-grid", "-a2", "-a4", "-a5"])
def test_a_published_value_stands_beside_ours_and_never_in_its_place(no_runs, monkeypatch, name):
    stand_in = recorded("laptop")
    monkeypatch.setattr(Library, "get", lambda *_: stand_in)
    monkeypatch.setattr(Study, "seeds", [0])
    table, number = Study("paper").show(f"table{name}"), name.strip("-").split("-")[0].upper()
    theirs = table.data.filter(like="Paper").to_numpy().ravel()
    rows = published().query("table == @number and backbone != 'tiny-imagenet'")
    rows = rows[rows["metric"].isin(["faa", "average_accuracy", "last_accuracy"])]
    assert sorted(theirs[~np.isnan(theirs)]) == sorted(rows["value"]), number
    assert all(re.search("Paper: (FAA|Avg|Last)", c) for c in table.data.filter(like="Paper"))
    assert set(table.mean.to_numpy().ravel()) <= {stand_in.record[metric] for metric in METRICS}


def test_a_small_scale_makes_the_rest_of_the_grid_only_if_asked(no_runs, monkeypatch):
    monkeypatch.setattr(Library, "seconds", lambda *_, **__: 1)

    def planned(study, *names):
        return " ".join(study.plan(*names)["run"])

    usual = planned(Study("laptop", fresh=True))
    assert not re.search("imagenet-r|five-datasets|cub200|eurosat|sup-21k", usual)
    assert "five-datasets" in planned(Study("laptop", fresh=True), "table8")
    whole = planned(Study("laptop", fresh=True, whole_grid=True))
    assert all(name in whole for name in ("imagenet-r", "five-datasets", "eurosat", "sup-21k"))
    assert "train_per_class=None" not in planned(Study("overnight", fresh=True))
    with pytest.raises(HidekitError, match="only at laptop scale"):
        Study("demo").plan("tuning")


def test_every_method_gets_equally_many_tries_on_validation_images(no_runs):
    tries = {}
    for cell in Study("laptop").cells("tuning"):
        assert cell.config.split == "validation"
        tries.setdefault((cell.config.method, cell.config.backbone), set()).add(cell.config.key())
    trained = {m for m in METHODS if configure(method=m).method_class.trains} - {"naive", "sprompt"}
    fig2 = {(cell.config.method, cell.config.backbone) for cell in Study("laptop").cells("fig2")}
    on_both = {(m, b) for m in trained for b in ("dinov2-small", "sup-21k")}
    on_dino = {(m, "dino-1k") for m, _ in fig2 if m in trained}
    on_dino |= {("hide", "dino-1k"), ("hide+", "dino-1k")}
    on_augreg = {(m, "augreg-21k") for m in ("linear", "ranpac", "hide", "hide+")}
    assert set(tries) == on_both | on_dino | on_augreg | {(m, b) for m, b in fig2 if m in trained}
    assert set(map(len, tries.values())) == {4}


BACKBONES_OF_FIG2 = ("dinov2-small", "facebook/dinov2-base", "sup-21k")


def test_fig2_has_two_pretrainings_of_one_size(no_runs):
    configs = {cell.config.backbone: cell.config for cell in Study("laptop").cells("fig2")}
    assert tuple(configs) == BACKBONES_OF_FIG2
    sizes = {
        (*SHAPES[name][:2], configs[name].image_size / SHAPES[name][2], configs[name].epochs)
        for name in BACKBONES_OF_FIG2[1:]
    }
    assert sizes == {(768, 12, 8, 1)}  # Width, depth, patches along a side, and epochs.


def test_each_methods_rates_are_those_of_its_best_try(no_runs):
    tries = {}
    for record in sorted(Study("laptop").records("tuning"), key=lambda record: record["faa"]):
        config = config_of(record)
        tries.setdefault((config.method, config.backbone), {})[config.lr, config.head_lr] = record
    cautious = ("dino-1k", "augreg-21k")  # A rate changes there only if a try is clearly better.
    assert {backbone for _, backbone in tries} == {*BACKBONES_OF_FIG2, *cautious}
    for (method, backbone), by_rates in tries.items():
        *_, best = by_rates.values()
        for scale in ("laptop", "overnight"):
            if (method, backbone, scale) == ("ease", "sup-21k", "overnight"):
                continue  # It has a try of its own at 224 px.
            usual = configure(scale, method=method, backbone=backbone, train_per_class=50)
            chosen = by_rates[usual.lr, usual.head_lr]
            if backbone in cautious or (method, backbone) == ("hide+", "dinov2-small"):
                assert hidekit.compare(best, chosen)["low"] < 0
            else:
                assert chosen is best, (scale, method, backbone)


NEED_OTHER_DATA = ("tuning", "table3-grid", "table4-grid", "table7-grid")
NEED_OTHER_DATA += ("whole-benchmark", "whole-rates", "claims")


def test_every_figure_draws_on_a_users_own_data_and_exports_without_the_backbone(
    study_of_own_data, forbid_backbone
):
    study = study_of_own_data
    names = [name for name in Study.names if name not in (*NEED_OTHER_DATA, "from-scratch", "umap")]
    study.reproduce(*names)
    forbid_backbone()
    findings = study.findings(*names)
    assert "Does one head beat a head for each task?" in findings.data["question"].tolist()
    assert "shipped" not in findings.text
    assert "lacks" not in findings.text
    assert study.show("table1").mean.loc["CODA-Prompt", "FAA"] == study.run(method="coda").faa
    assert {file.suffix for file in study.export("cka")} >= {".pdf", ".tex"}


def test_the_verdict_under_an_embedding_is_about_the_classes_shown(trained):
    chosen = trained.classes[1:4]
    scores = probes.separation_by_class(trained, chosen).set_index("class")
    assert sorted(scores.index) == sorted(chosen)
    shown = probes.embeddings(trained, classes=chosen).groupby("features")["separation"].first()
    assert scores["uninstructed"].mean() == pytest.approx(shown["uninstructed"], abs=1e-5)
    assert scores["own"].mean() == pytest.approx(shown["own prompt"], abs=1e-5)


def test_a_method_added_to_a_list_is_in_the_table_and_the_findings(study_of_own_data):
    results = study_of_own_data.runs(["hide", NearestHead], seed=[0, 1])
    assert tabulate(results).mean.index.tolist() == ["HiDe-Prompt", "NearestHead"]
    text = judge(results, {"Is it better?": ("NearestHead", "HiDe-Prompt")}).text
    gap = hidekit.compare(results["run"][1::2], results["run"][::2])
    assert f"{gap.difference:+.1f} ({gap.low:+.1f} to {gap.high:+.1f})" in text.replace("−", "-")
    assert "2 seeds · 4 runs made here" in text


@pytest.mark.parametrize(
    ("low", "high", "paper", "verdict", "match"),
    [
        (-0.9, 0.1, 2.8, "too close to tell", "no, smaller"),
        (-1, 3, 2.8, "too close to tell", "not ruled out"),
        (2, 3, 2.8, "yes", "yes"),
        (4, 5, 2.8, "yes", "no, larger"),
        (1, 2, 2.8, "yes", "no, smaller"),
        (-5, -4, 2.8, "no", "no, opposite"),
        (-5, -4, -4.5, "no", "yes"),
        (-4, 0.2, 0.5, "too close to tell", "no, smaller"),
        (1, 2, np.nan, "yes", ""),
    ],
)
def test_a_verdict_says_if_there_is_an_effect_and_if_it_is_the_papers(
    low, high, paper, verdict, match
):
    finding = Finding("?", (low + high) / 2, low, high, paper=paper)
    assert (finding.verdict, finding.match) == (verdict, match)


def test_findings_hold_our_difference_and_the_papers_and_export_with_intervals(no_runs):
    results = Study("overnight").read(["coda", "hide"], backbone="sup-21k")
    findings = judge(results, {"Is 5% & more?": ("HiDe-Prompt", "CODA-Prompt")}, paper="1")
    (row,) = findings.rows
    assert row.difference == pytest.approx(results["faa"][1] - results["faa"][0])
    assert row.paper == pytest.approx(92.61 - 86.94)
    latex = figures.export(findings, "findings")[0].read_text()
    assert r"Is 5\% \& more?" in latex
    assert f"({row.low:+.1f} to {row.high:+.1f})" in latex
    assert "two runs" in findings.text


def test_a_variant_under_another_name_gets_no_published_value(no_runs):
    variants = {"HiDe-Prompt": {}, "No TAP": {"head": "trained"}}
    table = tabulate(Study("overnight").read(variants), paper="1")
    assert table.data["Paper: FAA"].fillna(0).tolist() == [92.61, 0]


def test_each_row_says_whose_runs_it_has(no_runs):
    results = Study("laptop").runs(["hide", "lda"])
    assert set(results["source"]) == {"shipped"}
    mine = dict(results["run"][0].record, source="made here", id="mine")
    results.loc[2] = results.loc[0].to_dict() | {"run": mine}
    table = tabulate(results)
    assert table.data["Runs"].tolist() == ["1 shipped, 1 made here", "1 shipped"]
    assert "1 run made here, 2 runs shipped" in table.markdown()


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("replaced", ["images", "labels", "weights"])
def test_a_study_never_returns_the_record_of_other_content(tiny, tmp_path, fresh, replaced):
    data, vit = shutil.copytree(tiny["data"], tmp_path / "data"), write_backbone(tmp_path / "vit")
    settings = tiny | {"data": data, "backbone": vit, "method": "ncm"}
    study = Study(**settings, fresh=fresh)
    old = study.run()
    if replaced == "images":
        write_class(data / "test" / "plain", pattern=0, count=12)
    elif replaced == "labels":
        (data / "test" / "plain" / "00.png").rename(data / "test" / "café" / "99.png")
    else:
        write_backbone(vit, seed=1)
    assert not study.records("every-method")
    assert study.run().record["id"] == hidekit.run(**settings).record["id"] != old.record["id"]


@needs_shared
def test_the_published_values_are_the_papers():
    rows = (SHARED / "papers" / "published.csv").read_text().splitlines()
    assert (ROOT / "data" / "published.csv").read_text().splitlines() == rows
    assert len(published()) == len(rows) - 1
