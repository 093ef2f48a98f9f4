import base64
import io
import threading
from collections import ChainMap
from itertools import product

import matplotlib.pyplot as plt
import pytest
from PIL import Image

import hidekit
from hidekit import probes, widgets
from hidekit.backbone import weights
from hidekit.backbone.vit import Backbone
from hidekit.core.downloads import Published
from hidekit.figures.canvas import Plot
from hidekit.methods.hide.method import HiDe
from hidekit.runs import store
from hidekit.runs.config import configure
from hidekit.runs.shelf import Shelf
from hidekit.study import Grid, Study, tabulate


def old_prompts(run):
    return widgets.OldPromptAttention(run.vary(method="coda"))


def compared_runs(run):
    return widgets.MethodComparison([run, run.vary(method="l2p"), run.vary(method="ncm")])


def compared_study(run):
    run.vary(method="ncm")
    return widgets.MethodComparison(hidekit.study.Study(**run.config.changes()))


def loss_panel(run):
    run.vary(method="apg", tri_weight=0)
    return widgets.LossPanel(run.vary(method="apg"))


def pasted(widget):
    """The value of a new notebook's cell that holds the widget's code."""
    *setup, last = widget.code.splitlines()
    exec("\n".join(setup), scope := {})
    return eval(last, scope)


@pytest.fixture
def forbid_training(monkeypatch):
    """Call it, and from then on a training pass through the backbone fails."""
    forward = Backbone.forward

    def without_gradients(*given, **named):
        features = forward(*given, **named)
        assert not features.requires_grad, "something trained"
        return features

    return lambda: monkeypatch.setattr(Backbone, "forward", without_gradients)


def choose(widget, **values):
    for key, value in values.items():
        widget.controls[key].value = value
    widget.wait()


def visible(part):
    return part.layout.display != "none"


@pytest.fixture
def run(tiny):
    """A run of this test's own, with no other training beside it."""
    return hidekit.run(**tiny)


@pytest.mark.parametrize(
    ("controls", "settings"),
    [
        ({"tap": False}, {"head": "trained"}),
        ({"tii": False}, {"router": "keys"}),
        ({"router": "true", "head": "lda"}, {"router": "true", "head": "lda"}),
        ({"statistics": "centroids"}, {"statistics": "centroids"}),
    ],
    ids=str,
)
def test_a_readout_shows_the_apis_value_without_the_backbone(
    run, forbid_backbone, controls, settings
):
    run.fill_bank()
    forbid_backbone()
    panel = widgets.AblationPanel(hidekit.load(run.folder))
    choose(panel, **controls)
    expected = run.vary(**settings)
    assert panel.record["accuracy"] == expected.accuracy
    assert f">{expected.faa:.2f}</b> ({expected.faa - run.faa:+.2f})" in panel._summary.value
    panel.pin()
    choose(panel, tii=True, tap=True, statistics="covariance")
    assert f">{run.faa:.2f}</b> ({run.faa - expected.faa:+.2f})" in panel._summary.value


def test_the_panel_starts_from_a_naive_run_with_everything_off(tiny):
    run = hidekit.run(**tiny, method="naive")
    panel = widgets.AblationPanel(run)
    assert not any(panel.controls[part].value for part in ("ensemble", "tii", "tap", "cr"))
    assert "This is the pinned setting" in panel._summary.value
    choose(panel, tap=True)
    assert panel.record["accuracy"] == run.vary(head="tap").accuracy


def test_the_final_accuracy_comes_before_the_curve(run):
    panel, shown = widgets.AblationPanel(run), []
    panel._summary.observe(lambda change: shown.append(change["new"]), "value")
    choose(panel, tap=False)
    _, early, final = shown
    assert all(f">{panel.record['faa']:.2f}<" in summary for summary in (early, final))
    assert "Filling in" in early
    assert f">{panel.record['caa']:.2f}<" in final


def test_controls_agree_and_one_without_effect_is_disabled_with_a_reason(run):
    panel = widgets.AblationPanel(run)
    controls = panel.controls
    choose(panel, router="lda")
    assert not controls["tii"].value
    choose(panel, router="keys", tap=False, cr=False)
    assert controls["head"].value == "trained"
    assert (controls["statistics"].disabled, controls["cr_weight"].disabled) == (True, True)
    assert "λ needs CR. This router and head use no statistics." in panel._hint.value


@pytest.mark.parametrize(
    "change", [{"ensemble": False}, {"cr": False}, {"cr_weight": 0.01}, {"seed": 1}], ids=str
)
def test_a_setting_that_needs_training_says_so_and_trains_on_request(run, change):
    panel = widgets.AblationPanel(run)
    choose(panel, **change)
    assert panel.record is None
    assert "needs training</b>: about" in panel._summary.value
    assert visible(panel._train)
    with pytest.raises(hidekit.HidekitError, match="no finished view"):
        panel.export()
    panel.train().join()
    panel.wait()
    scope = {}
    exec(panel.code, scope)
    assert scope["shown"].folder != run.folder
    assert f">{scope['shown'].faa:.2f}<" in panel._summary.value
    assert not visible(panel._train)


def test_training_can_be_cancelled_and_taken_up_again(run, monkeypatch):
    panel, learn, started = widgets.AblationPanel(run), HiDe.wtp, []
    reached, go_on = threading.Event(), threading.Event()

    def slowly(self, task):
        started.append(task.index)
        if task.index == 1:
            reached.set()
            go_on.wait(60)
        return learn(self, task)

    monkeypatch.setattr(HiDe, "wtp", slowly)
    choose(panel, seed=2)
    training = panel.train()
    assert reached.wait(60)
    assert visible(panel._cancel)
    assert 0 < panel._bar.value < 1
    panel._cancel.click()
    go_on.set()
    training.join()
    assert panel.record is None
    assert "Training stopped" in panel._status.value
    panel.train().join()
    assert panel.record["config"]["seed"] == 2
    assert started == [0, 1, 1, 2]


def test_an_error_is_a_sentence_in_the_widget_and_then_goes(run):
    explorer = widgets.EmbeddingExplorer(run)
    choose(explorer, classes=[])
    assert "needs at least 10 images, not 0" in explorer._message.value
    assert not visible(explorer._picture)
    choose(explorer, task=2)
    assert explorer.controls["classes"].value == tuple(run.classes[2:4])
    assert "needs" not in explorer._message.value
    assert visible(explorer._picture)


def test_a_saved_notebook_can_be_kept_free_of_the_datas_images(run):
    colours = []
    for save_image in (True, False):
        bundle = widgets.ImageInspector(run, save_image=save_image)._repr_mimebundle_()
        picture = Image.open(io.BytesIO(base64.b64decode(bundle["image/png"])))
        colours.append(len(picture.crop((140, 110, 240, 260)).getcolors(10_000)))
    assert colours[0] > colours[1] == 1


def test_the_inspector_steps_through_only_the_mistakes(run):
    inspector = widgets.ImageInspector(run)
    mistakes = probes.predictions(run).query("label != predicted").index.tolist()
    assert len(mistakes) > 1
    choose(inspector, mistakes=True)
    for image in (mistakes[0], mistakes[-1]):
        assert f"Image {image} is" in inspector._summary.value
        assert "a mistake" in inspector._summary.value
        inspector.step(-1)
        inspector.wait()


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (widgets.AblationPanel, {"tap": False}),
        (widgets.EmbeddingExplorer, {"prompt": 2}),
        (widgets.ImageInspector, {"image": 30}),
        (old_prompts, {"block": 2}),
        (compared_runs, {"method": ["L2P", "HiDe-Prompt"], "metric": "ffm"}),
        (compared_study, {"metric": "caa"}),
        (loss_panel, {"tri": False}),
    ],
)
def test_the_code_shown_draws_the_view_and_export_overwrites_nothing(
    run, tmp_path, capsys, forbid_training, kind, change
):
    widget = kind(run)
    assert widget._repr_mimebundle_()["image/png"]
    first = widget._picture.value
    forbid_training()
    choose(widget, **change)
    assert pasted(widget).png() == widget._picture.value != first
    assert capsys.readouterr().out
    for _ in range(2):
        widget._export.click()
    widget.wait()
    assert f"Wrote {tmp_path / 'figures'}" in widget._message.value
    assert len(list((tmp_path / "figures").glob("*.png"))) == 1, "a double click exports once"
    widget.export()
    pictures = list((tmp_path / "figures").glob("*.png"))
    assert [Image.open(file).width for file in pictures] == [1650, 1650]
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    "kind",
    [
        widgets.AblationPanel,
        widgets.EmbeddingExplorer,
        widgets.LossPanel,
        widgets.MethodComparison,
        widgets.OldPromptAttention,
    ],
)
def test_a_view_of_shipped_records_and_its_code_need_no_backbone(forbid_backbone, kind):
    forbid_backbone()
    widget = kind(Study("laptop"))
    assert pasted(widget).png() == widget._picture.value


def test_all_sixteen_settings_answer_from_shipped_records(trained, forbid_backbone, monkeypatch):
    records, expected = {}, {}
    for backbone, *on in product(["sup-21k", "dino-1k"], *[[False, True]] * 4):
        off = [{"ensemble": "none"}, {"router": "keys"}, {"head": "trained"}, {"cr_weight": 0}]
        settings = ChainMap(*(part for part, is_on in zip(off, on, strict=True) if not is_on))
        config = configure("overnight", backbone=backbone, **settings)
        expected[backbone, *on] = faa = len(records)
        records[config.key()] = trained.record | config.as_record() | {"faa": faa}
    monkeypatch.setattr("hidekit.study.library._shipped", lambda: records)
    forbid_backbone()
    panel, keys = (
        widgets.AblationPanel(Study("overnight")),
        ("backbone", "ensemble", "tii", "tap", "cr"),
    )
    with monkeypatch.context() as patch:
        patch.setattr("hidekit.figures.canvas.Plot.png", lambda _: b"")  # Drawing is slow.
        patch.setattr("hidekit.widgets.ablation.overview", lambda *_: Plot())
        for values, faa in expected.items():
            choose(panel, **dict(zip(keys, values, strict=True)))
            assert f'faa">{faa:.2f}<' in panel._summary.value
    choose(panel, tii=False, cr=False)
    assert "FAA: 84.76 (its Table 3" in panel._summary.value
    assert "the change from HiDe-Prompt (pinned)" in panel._summary.value
    choose(panel, ensemble=False)
    assert "paper" not in panel._summary.value


@pytest.mark.parametrize(
    "kind", [widgets.EmbeddingExplorer, widgets.ImageInspector, widgets.OldPromptAttention]
)
def test_a_widget_without_a_run_offers_to_train_it(tiny, tmp_path, kind):
    widget = kind(Study(**tiny))
    assert "needs training</b>: about" in widget._summary.value
    assert not list(tmp_path.glob("runs/*/model.safetensors"))
    widget.train().join()
    widget.wait()
    assert visible(widget._picture)
    assert not visible(widget._train)


def test_a_view_that_needs_a_shipped_runs_model_offers_to_train_it(forbid_backbone):
    forbid_backbone()
    run = hidekit.study.recorded("laptop")
    explorer, inspector = widgets.EmbeddingExplorer(run), widgets.ImageInspector(run)
    choose(explorer, task=2)
    for widget in (explorer, inspector):
        assert "after downloading the images of CIFAR-100" in widget._summary.value
        assert visible(widget._train)


def test_a_users_class_in_table_1_is_compared_and_its_code_trains_nothing(tiny, forbid_training):
    class Mine(HiDe):
        pass

    study = Study(**tiny)
    study.draw("table1", Grid([Mine, "ncm"]), lambda results: (tabulate(results), None))
    study.reproduce("table1")
    forbid_training()
    comparison = widgets.MethodComparison(study)
    assert set(comparison.controls["method"].options) == {"Mine", "Nearest mean"}
    assert pasted(comparison).png() == comparison._picture.value


def test_a_readout_of_a_users_class_and_its_code_train_nothing(tiny, forbid_training):
    class Mine(HiDe):
        pass

    panel = widgets.AblationPanel(hidekit.run(**tiny, method=Mine))
    forbid_training()
    choose(panel, tap=False)
    assert "Mine, head=trained" in panel._view.draw().entries
    assert pasted(panel).png() == panel._picture.value


def test_the_legend_names_every_changed_setting(run):
    def legend():
        return list(panel._view.draw().entries)

    panel = widgets.AblationPanel(run)
    choose(panel, statistics="variance", tap=False)
    assert legend()[0] == "WTP+TII+CR, statistics=variance"
    panel.pin()
    choose(panel, tap=True)
    assert legend()[0] == "HiDe-Prompt, statistics=variance"


def test_runs_that_differ_in_a_setting_are_not_compared_as_seeds(run):
    runs = [run, run.vary(statistics="variance")]
    methods = widgets.MethodComparison(runs).controls["method"].options
    assert methods == ("HiDe-Prompt, statistics=covariance", "HiDe-Prompt, statistics=variance")


def test_the_comparison_names_the_best_and_says_when_nothing_is_chosen(run):
    widget = compared_runs(run)
    assert f"at {max(r['faa'] for r in widget._records):.2f}" in widget._summary.value
    choose(widget, method=[])
    assert "No run has" in widget._message.value


def test_old_prompt_attention_follows_the_chosen_runs_blocks(run):
    deeper = run.vary(method="coda", prompt_blocks=3)
    widget = widgets.OldPromptAttention({"three": deeper, "two": run.vary(method="coda")})
    choose(widget, block=3)
    share = probes.old_prompt_attention(deeper).query("block == 3 and task > 1")["share"].mean()
    assert f"<b>{share:.2f}</b>" in widget._summary.value
    choose(widget, run="two")
    assert widget.controls["block"].value == "all"
    with pytest.raises(hidekit.HidekitError, match="needs a run of coda"):
        widgets.OldPromptAttention(run)


def test_a_status_shows_only_beside_its_own_setting(run, monkeypatch):
    panel, reached, go_on = widgets.AblationPanel(run), threading.Event(), threading.Event()
    learn = HiDe.wtp
    monkeypatch.setattr(
        HiDe, "wtp", lambda *given: reached.set() or (go_on.wait(60) and learn(*given))
    )
    choose(panel, seed=2)
    training = panel.train()
    assert reached.wait(60)
    choose(panel, seed=0)
    assert panel._status.value.startswith("Training another setting (seed=2)")
    panel.cancel()
    go_on.set()
    training.join()
    panel.wait()
    assert panel._status.value == ""
    choose(panel, seed=2)
    assert "Training stopped" in panel._status.value


def test_the_last_picture_fades_while_the_next_is_computed(run, monkeypatch):
    explorer, go_on = widgets.EmbeddingExplorer(run), threading.Event()
    monkeypatch.setattr("hidekit.probes.embedding._umap", lambda x, _: go_on.wait(60) * x[:, :2])
    monkeypatch.setattr("hidekit.probes.embedding._cache", {})
    explorer.controls["method"].value = "umap"
    assert (explorer._picture.layout.opacity, explorer._summary.value, explorer.code) == (
        "0.15",
        "",
        "",
    )
    go_on.set()
    explorer.wait()
    assert explorer._picture.layout.opacity is None


def test_a_panel_finds_what_was_stored_after_it_opened(run):
    apg = run.vary(method="apg")
    panels = widgets.AblationPanel(run), widgets.LossPanel(apg)
    others = run.vary(method="naive"), apg.vary(tri_weight=0)
    choose(panels[0], ensemble=False, cr=False, tii=False, tap=False)
    choose(panels[1], tri=False)
    assert [panel.record["id"] for panel in panels] == [other.record["id"] for other in others]


def test_cancel_stops_a_download(run, loopback, monkeypatch, tmp_path):
    loopback.files["/big.pth"] = bytes(2**22)
    monkeypatch.setitem(weights.CHECKPOINTS, "sup-21k", Published(f"{loopback.url}/big.pth"))
    panel = widgets.AblationPanel(run)
    choose(panel, backbone="sup-21k")
    assert "after downloading the weights of Sup-21K." in panel._summary.value
    panel._bar.observe(lambda _: panel.cancel(), "value")
    panel.train().join()
    panel.wait()
    assert "Training stopped" in panel._status.value
    assert not list(tmp_path.rglob("big.pth"))


def test_an_estimate_uses_measured_times_and_finished_tasks(run, monkeypatch):
    config, write = configure(**run.config.changes(), seed=1), store.write_model

    def estimate_after_a_run_of(seconds):
        measured = {"seconds": {"total": seconds}, "passes": 1000}
        store.amend_record(run.folder, lambda record: record | measured)
        return Shelf(run.folder.parent).seconds(config)

    quick, whole = estimate_after_a_run_of(100.0), estimate_after_a_run_of(1000.0)
    assert whole == pytest.approx(10 * quick)

    def interrupt(*given):
        write(*given)
        raise KeyboardInterrupt

    monkeypatch.setattr(store, "write_model", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run.vary(seed=1)
    assert Shelf(run.folder.parent).seconds(config) == pytest.approx(whole * 2 / 3, rel=0.1)


def test_a_class_keeps_its_colour_whatever_else_is_ticked(run):
    explorer, colours = widgets.EmbeddingExplorer(run), []
    choose(explorer, task="all")
    for box in explorer.controls["classes"].children[1:3]:
        box.value = False
        explorer.wait()
        colours.append(explorer._view.draw().entries[run.classes[-1]].get_markerfacecolor())
    assert explorer.controls["classes"].value == tuple(run.classes[2:])
    assert colours[0] == colours[1]
