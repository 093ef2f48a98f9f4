import json
import shutil

import numpy as np
import pytest
from helpers import METHODS, ROOT, SHARED, needs_shared, write_backbone, write_class
from test_variants import NearestHead

import hidekit
from hidekit import HidekitError
from hidekit.backbone.weights import SHAPES
from hidekit.core import downloads
from hidekit.runs.config import configure
from hidekit.runs.engine import Job
from hidekit.runs.records import config_of
from hidekit.study import Study, judge, published, tabulate


@pytest.fixture
def no_runs(monkeypatch):
    monkeypatch.setattr(Job, "finish", lambda *_: pytest.fail("a run was started"))
    with downloads.forbidden():
        yield


@pytest.fixture(scope="module")
def own(tiny, tmp_path_factory):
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
    assert scale == "paper" or len({(c.epochs, c.batch_size) for c in configs}) == 1
    assert configure(scale, recipe="fast", head="trained").keep_patches == 1


def test_fresh_ignores_the_shipped_records(no_runs):
    assert Study("laptop").plan("table3").empty
    plan = Study("laptop", fresh=True).plan("table3")
    assert plan["work"].value_counts().to_dict() == {"training": 3, "readout": 3}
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


def test_the_papers_tables_have_every_cell_in_the_released_recipe(no_runs):
    study = Study("paper")
    planned = {
        c.config.key() for name in ("table1", "table2", "table8") for c in study._asked(name)
    }
    cells = published().query("paper == 'hide' and table in ['1', '2', '8']")
    assert cells.groupby(["benchmark", "backbone", "method"]).ngroups == 50 + 25 + 10
    for data, backbone, method in cells[["benchmark", "backbone", "method"]].to_numpy():
        settings = {"data": data, "backbone": backbone, "method": method, "recipe": "released"}
        assert {configure("paper", **settings, seed=seed).key() for seed in range(3)} <= planned
    rates = {(cell.config.lr, cell.config.schedule) for cell in study._asked("table6")}
    assert rates == {(0.001, "quarter-cosine"), (0.001, "constant"), (0.005, "constant")}


@pytest.mark.parametrize("name", [*"12568", "3-grid", "4-grid", "7-grid", "-a2", "-a4", "-a5"])
def test_a_published_value_stands_beside_ours_and_never_in_its_place(no_runs, monkeypatch, name):
    monkeypatch.setattr(Study, "reproduce", lambda *_: None)
    table, number = Study("paper").show(f"table{name}"), name.strip("-").split("-")[0].upper()
    theirs = table.data.filter(like="Paper").to_numpy().ravel()
    rows = published().query("table == @number and backbone != 'tiny-imagenet'")
    rows = rows[rows["metric"].isin(["faa", "average_accuracy", "last_accuracy"])]
    assert sorted(theirs[~np.isnan(theirs)]) == sorted(rows["value"]), number
    assert table.markdown().count("not run") == table.mean.size


def test_a_small_scale_runs_the_rest_of_the_grid_only_if_asked(no_runs):
    study = Study("laptop")
    assert study.plan("table8").empty
    assert len(Study("laptop", whole_grid=True).plan("table8")) == 12
    whole = ("whole-benchmark", "whole-rates")
    assert Study("overnight", fresh=True).plan(*whole).empty
    assert len(Study("overnight", fresh=True, whole_grid=True).plan(*whole)) == 14 + 5 + 4
    assert "Not run at laptop scale" in study.findings("table8").text
    study.reproduce("table2")
    assert "not run" in study.export("table2")[1].read_text()
    with pytest.raises(HidekitError, match="only at laptop scale"):
        Study("demo").plan("tuning")


def test_every_method_gets_equally_many_tries_on_validation_images(no_runs):
    tries = {}
    for cell in Study("laptop")._asked("tuning"):
        assert cell.config.split == "validation"
        tries.setdefault((cell.config.method, cell.config.backbone), set()).add(cell.config.key())
    trained = {m for m in METHODS if configure(method=m).method_class.trains} - {"naive", "sprompt"}
    fig2 = {(cell.config.method, cell.config.backbone) for cell in Study("laptop")._asked("fig2")}
    on_both = {(m, b) for m in trained for b in ("dinov2-small", "sup-21k")}
    assert set(tries) == on_both | {(m, b) for m, b in fig2 if m in trained}
    assert set(map(len, tries.values())) == {4}


BACKBONES_OF_FIG2 = ("dinov2-small", "facebook/dinov2-base", "sup-21k")


def test_fig2_has_two_pretrainings_of_one_size(no_runs):
    configs = {cell.config.backbone: cell.config for cell in Study("laptop")._asked("fig2")}
    assert tuple(configs) == BACKBONES_OF_FIG2
    sizes = {
        (*SHAPES[name][:2], configs[name].image_size / SHAPES[name][2], configs[name].epochs)
        for name in BACKBONES_OF_FIG2[1:]
    }
    assert sizes == {(768, 12, 8, 1)}  # Width, depth, patches along a side, and epochs.


def test_each_methods_rates_are_those_of_its_best_try(no_runs):
    best = {}
    for record in sorted(Study("laptop").records("tuning"), key=lambda record: record["faa"]):
        config = config_of(record)
        best[config.method, config.backbone] = (config.lr, config.head_lr)
    assert {backbone for _, backbone in best} == set(BACKBONES_OF_FIG2)
    for (method, backbone), rates in best.items():
        for scale in ("laptop", "overnight"):
            usual = configure(scale, method=method, backbone=backbone)
            assert (usual.lr, usual.head_lr) == rates, (scale, method, backbone)


NEED_OTHER_DATA = ("tuning", "table3-grid", "table4-grid", "table7-grid")
NEED_OTHER_DATA += ("whole-benchmark", "whole-rates")


def test_every_figure_draws_on_a_users_own_data_and_exports_without_the_backbone(
    own, forbid_backbone
):
    names = [name for name in Study.names if name not in (*NEED_OTHER_DATA, "from-scratch", "umap")]
    findings = own.findings(*names).text
    assert "| Does one head beat a head for each task? | – | " in findings
    assert "shipped" not in findings
    forbid_backbone()
    coda = own.run(method="coda")
    assert own.show("table1").mean.loc["CODA-Prompt", "FAA"] == coda.faa
    assert len(own.export("leakage", "cka", "table1")) == 5 + 5 + 4


def test_a_method_added_to_a_list_is_in_the_table_and_the_findings(own):
    results = own.runs(["hide", NearestHead], seed=[0, 1])
    assert tabulate(results).mean.index.tolist() == ["HiDe-Prompt", "NearestHead"]
    text = judge(results, {"Is it better?": ("NearestHead", "HiDe-Prompt")}).text
    gap = hidekit.compare(results["run"][1::2], results["run"][::2])
    assert f"{gap.difference:+.1f} ({gap.low:+.1f} to {gap.high:+.1f})" in text
    assert "2 seeds · 4 runs made here" in text


@pytest.mark.parametrize(("wrong", "word"), [(30, "yes"), (-30, "no"), (1, "too close to tell")])
def test_a_verdict_follows_the_interval(own, wrong, word):
    results = own.runs({"a": {}, "b": {}})
    right = [np.arange(72) >= max(0, sign * wrong) for sign in (-1, 1)]
    marks = [["".join(map(str, own)) for own in m.astype(int).reshape(6, 12)] for m in right]
    changes = [{"correct": m, "faa": 100 * r.mean()} for m, r in zip(marks, right, strict=True)]
    results["run"] = [run.record | new for run, new in zip(results["run"], changes, strict=True)]
    assert f"**{word}**" in judge(results, {"?": ("a", "b")}).text


def test_each_row_says_whose_runs_it_has(no_runs, own):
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
