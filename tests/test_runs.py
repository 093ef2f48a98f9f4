import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
from helpers import LEARNERS, ROOT, python, write_backbone, write_class

import hidekit
from hidekit import HidekitError
from hidekit.core import progress
from hidekit.methods.hide import method as hide
from hidekit.methods.hide import prompts
from hidekit.runs import store
from hidekit.runs.config import configure
from hidekit.runs.readouts import Readouts

KILLED = """
import json, os, signal, sys
import hidekit
from hidekit.core import progress

def kill(stage, done):
    if stage == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)

with progress.listening(kill):
    hidekit.run(**json.loads(sys.argv[1]))
"""


@pytest.fixture
def tasks_trained(monkeypatch):
    indices, learn = [], hide.HiDe.wtp

    def spy(self, task):
        indices.append(task.index)
        return learn(self, task)

    monkeypatch.setattr(hide.HiDe, "wtp", spy)
    return indices


def assert_same_model(one, other):
    assert one.accuracy == other.accuracy
    torch.testing.assert_close(
        *(store.read_model(r.folder)[0] for r in (one, other)), atol=0, rtol=0
    )


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_resumes_at_its_last_task_with_the_same_numbers(
    tiny, trained, tmp_path, tasks_trained
):
    assert python("-c", KILLED, json.dumps(tiny), "WTP of task 3").returncode == -signal.SIGKILL
    with pytest.raises(HidekitError, match="unfinished"):
        hidekit.load(tmp_path / "runs" / trained.folder.name)
    assert_same_model(hidekit.run(**tiny), trained)
    assert tasks_trained == [2]


@pytest.mark.parametrize("name", LEARNERS)
def test_every_method_resumes_without_its_bank(tiny, trained, tmp_path, monkeypatch, name):
    write, settings = store.write_model, tiny | LEARNERS[name]

    def interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write_model", interrupt)
        hidekit.run(**settings)
    shutil.rmtree(tmp_path / "runs" / ".bank", ignore_errors=True)  # Some methods keep none.
    assert_same_model(hidekit.run(**settings), hidekit.run(**settings, out=trained.folder.parent))


def test_two_callers_train_once(tiny, trained, tasks_trained):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda head: hidekit.run(**tiny, head=head), ["tap", "trained"])
    assert tasks_trained == [0, 1, 2]
    assert_same_model(first, trained)
    assert second.folder != first.folder


def test_a_run_is_named_by_content_and_returned_without_work(tiny, tmp_path, forbid_backbone):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    settings = tiny | {"data": data, "backbone": write_backbone(tmp_path / "vit"), "method": "ncm"}
    folders = [hidekit.run(**settings).folder]
    write_class(data / "test" / "plain", pattern=50, count=1)
    with pytest.raises(HidekitError, match="are not those of this run"):
        hidekit.probes.predictions(hidekit.load(folders[0]))
    folders.append(hidekit.run(**settings).folder)
    write_backbone(tmp_path / "vit", seed=1)
    with pytest.raises(HidekitError, match="weights or the configuration of"):
        hidekit.load(folders[1]).predict(data)
    folders.append(hidekit.run(**settings).folder)
    assert len(set(folders)) == 3

    forbid_backbone()
    moved = data.rename(tmp_path / "moved")
    assert hidekit.run(**settings | {"data": moved}).folder == folders[-1]
    assert hidekit.load(folders[-1]).config.data == str(moved)


def test_readouts_need_no_backbone_and_equal_runs_of_their_own(tiny, tmp_path, forbid_backbone):
    alone = hidekit.run(**tiny, router="keys", statistics="centroids", out=tmp_path / "alone")
    run = hidekit.run(**tiny)
    run.fill_bank()
    forbid_backbone()
    assert_same_model(run.vary(router="keys", statistics="centroids"), alone)
    readouts, results = Readouts(run), set()
    for router, head in product(
        ["keys", "tii", "lda", "true"], ["trained", "per-task", "tap", "lda"]
    ):
        stored = run.vary(router=router, head=head, statistics="variance")
        assert readouts.record(stored.config)["accuracy"] == stored.accuracy
        results.add(stored.caa)
    assert len(results) > 8


def test_a_bank_keeps_to_its_budget_and_changes_no_result(tiny, trained):
    run = hidekit.run(**tiny, router="true")
    model, test = run._model, run._stream.test
    for prompts_each in (1, 2, 3):
        run.fill_bank(gigabytes=(prompts_each + 0.5) * len(test) * 32 * 4 / 1e9)
        missing = sum(model.bank.missing(test.images, prompt) for prompt in model.prompts)
        assert missing == (3 - prompts_each) * len(test)
    assert_same_model(run.vary(router="tii"), trained)


def test_the_fast_recipe_is_a_run_of_its_own_and_says_so_everywhere(tiny, trained):
    fast = trained.vary(recipe="fast")
    assert (fast.config.epochs, fast.config.keep_patches) == (1, 0.5)
    assert fast.vary(recipe="standard").folder == trained.folder
    assert "hide (fast recipe)" in repr(hidekit.load(fast.folder))
    names = hidekit.figures.results_frame([trained, fast])["method"].tolist()
    assert names == ["HiDe-Prompt", "HiDe-Prompt, fast recipe"]
    assert configure("paper", data="imagenet-r", recipe="fast").epochs == 50 // 4
    with pytest.raises(HidekitError, match="Only hide has a fast recipe"):
        configure(method="l2p", recipe="fast")


def test_with_the_task_given_nothing_is_forgotten(trained, tiny):
    oracle = trained.vary(router="true", head="per-task")
    assert (oracle.ffm, oracle.record["task_accuracy"]) == (0, 100)
    with pytest.raises(HidekitError, match="cannot label new images"):
        oracle.predict(tiny["data"])


def test_a_damaged_bank_is_recomputed(tiny, tmp_path):
    run = hidekit.run(**tiny)
    expected = hidekit.probes.predictions(run)
    for file in (tmp_path / "runs" / ".bank").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:50])
    assert hidekit.probes.predictions(hidekit.load(run.folder)).equals(expected)


def test_a_non_finite_loss_names_its_stage_and_keeps_earlier_tasks(tiny, tmp_path, monkeypatch):
    def broken(features, means, temperature):
        return features.sum() * (torch.nan if len(means) else 0)

    monkeypatch.setattr(prompts, "cr_paper", broken)
    with pytest.raises(HidekitError, match="not finite in WTP of task 2, epoch 1"):
        hidekit.run(**tiny, cr_form="paper")
    (folder,) = (tmp_path / "runs").glob("hide-*")
    assert len(store.read_model(folder)[1]) == 1
    with pytest.raises(HidekitError, match="not finite in TII of task 1"):
        hidekit.run(**tiny, align_lr=1e30)


def test_progress_rises_to_the_end_and_names_each_stage(tiny):
    reports = []
    with progress.listening(lambda *report: reports.append(report)):
        hidekit.run(**tiny)
    stages, shares = zip(*reports, strict=True)
    assert {"WTP of task 1", "TII of task 2", "TAP of task 3"} <= set(stages)
    assert list(shares) == sorted(shares)
    assert 0.9 < shares[-1] <= 1


def test_progress_leaves_room_for_images_that_only_the_last_stage_scores(tiny):
    shares = {}
    with progress.listening(shares.__setitem__):
        hidekit.run(**tiny, method="coda", epochs=1, interim_share=0.2)
    assert shares["task 2"] < 0.6  # Less than its two thirds of the tasks.
    assert shares["task 3"] > 0.9


def test_a_terminal_gets_a_bar_with_the_time_left(tiny, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_BAR", progress._BAR | {"delay": 0, "mininterval": 0})
    hidekit.run(**tiny)
    out, err = capsys.readouterr()
    assert not out
    assert re.search(r"WTP of task 2: +\d+%.* \d\d:\d\d left", err)


def test_damaged_and_newer_runs_are_named(trained, tmp_path):
    folder = shutil.copytree(trained.folder, tmp_path / "copy")
    with pytest.raises(HidekitError, match=r"not a run's folder; choose from: .*copy"):
        hidekit.load(tmp_path)
    (folder / store.MODEL).write_bytes(b"cut")
    with pytest.raises(HidekitError, match=r"model\.safetensors is missing or damaged"):
        hidekit.load(folder).predict(trained.config.data)
    for text, message in [('{"format": 99}', "upgrade"), ('{"for', "damaged"), ("[]", "damaged")]:
        (folder / store.RECORD).write_text(text)
        with pytest.raises(HidekitError, match=message):
            hidekit.load(folder)


def test_a_run_stored_in_format_1_opens_and_predicts_as_it_did(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "stored" / "format-1")
    run = hidekit.load("run")
    expected = torch.tensor(json.loads((run.folder.parent / "logits.json").read_text()))
    digits = run._stream.test.images[:: len(run._stream.test) // len(expected)]
    torch.testing.assert_close(
        run.logits([d.decode() for d in digits]), expected, atol=1e-3, rtol=0
    )


def test_a_run_displays_its_summary_and_plot(trained):
    assert f"{trained.faa:.2f}%" in repr(trained)
    assert f"{trained.faa:.2f}%" in trained._repr_html_()
    assert "data:image/png" in trained._repr_html_()


@pytest.mark.parametrize("scale", ["demo", "laptop", "overnight", "paper"])
@pytest.mark.parametrize(
    "change", [{}, {"method": "naive", "head": "tap"}, {"backbone": "sup-21k"}]
)
def test_a_configuration_survives_as_its_changes_and_as_text(scale, change):
    config = configure(scale, **change)
    assert configure(**config.changes()) == config
    assert configure(**{k: str(v) for k, v in config.as_dict().items()}) == config
