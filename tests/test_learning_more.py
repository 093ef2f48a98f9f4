"""Adding classes to a saved model, and looking after the runs folder."""

import json
import shutil

import pytest
import torch
from filelock import FileLock
from helpers import LEARNERS, write_class
from typer.testing import CliRunner

import hidekit
from hidekit import HidekitError
from hidekit.cli import commands as cli
from hidekit.runs import store
from hidekit.runs.engine import LOCKS


def command(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


def part(tiny, folder, classes):
    for split in ("train", "test"):
        for name in classes:
            shutil.copytree(f"{tiny['data']}/{split}/{name}", folder / split / name)
    return folder


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "joint"])
def test_learning_later_gives_the_model_of_learning_at_once(tiny, tmp_path, name):
    settings = tiny | LEARNERS[name] | {"shuffle_classes": False}
    whole = hidekit.run(**settings, out="whole")
    old = part(tiny, tmp_path / "old", whole.classes[:4])
    first = hidekit.run(
        **settings | {"data": old, "tasks": 2, "pool_size": 4 if name == "coda" else 6}
    )
    shutil.rmtree(old)
    shutil.rmtree(tmp_path / "runs" / ".bank", ignore_errors=True)
    before = content(first.folder)
    later = first.learn(part(tiny, tmp_path / "new", whole.classes[4:]), shuffle_classes=False)
    assert content(first.folder) == before
    assert (later.classes, later.accuracy) == (whole.classes, [whole.accuracy[-1][-1:]])
    shutil.rmtree(first.folder)
    images = f"{tiny['data']}/test"
    near = {"atol": 0.01, "rtol": 0} if name == "inflora" else {}  # It paces itself by `tasks`.
    logits = hidekit.load(later.folder).logits(images)
    torch.testing.assert_close(logits, whole.logits(images), **near)


def test_the_command_adds_one_class_and_then_more(trained, tmp_path):
    for pattern, name in enumerate(["one/g", "two/h", "two/i"], 30):
        write_class(tmp_path / name, pattern, 15)
    once = json.loads(command("learn", trained.folder, "one", "--out", "new", "--json").stdout)
    printed = command("learn", once["run_dir"], "two", "--tasks", 2).stdout
    assert "added to an earlier run and scored alone" in printed
    assert "6, with 9 classes" in printed
    twice = hidekit.load(once["run_dir"]).learn("two", tasks=2)
    assert [len(row) for row in twice.accuracy] == [1, 2]
    assert twice.predict("one")["label"].mode()[0] == "g"
    assert twice.vary(head="lda").classes == twice.classes
    with pytest.raises(HidekitError, match="needs every task's images"):
        hidekit.probes.decomposition(twice)


def test_what_a_saved_model_cannot_learn_is_named(tiny, trained, tmp_path):
    write_class(tmp_path / "new" / "g", 30, 5)
    with pytest.raises(HidekitError, match=r"needs its own method, .*prompt_length"):
        trained.learn("new", method="l2p", prompt_length=2)
    with pytest.raises(HidekitError, match="Joint training cannot take new classes"):
        trained.vary(method="joint").learn("new")
    write_class(tmp_path / "new" / "plain", 31, 5)
    with pytest.raises(HidekitError, match="already has plain"):
        trained.learn("new")


def test_runs_are_listed_with_their_state_and_survive_dropping_the_caches(tiny, tmp_path):
    done, stopped, running, cut = (hidekit.run(**tiny, method="ncm", seed=s) for s in range(4))
    for run in (stopped, running):
        (run.folder / store.RECORD).unlink()
    (cut.folder / store.MODEL).write_bytes(b"cut")
    with FileLock(tmp_path / "runs" / LOCKS / running.folder.name.split("-")[1]):
        listed = {row["run"]: row for row in json.loads(command("runs", "--json").stdout)}
    states = [listed[run.folder.name]["state"] for run in (done, stopped, running, cut)]
    assert states == ["finished", "stopped", "running", "unreadable"]
    size = sum(map(len, content(done.folder).values()))
    assert listed[done.folder.name]["megabytes"] == pytest.approx(size / 1e6)
    assert f"{done.faa:.2f}" in command("runs", "--drop-caches").stdout
    assert not (tmp_path / "runs" / ".bank").exists()
    assert hidekit.run(**tiny, method="ncm", seed=1).accuracy == stopped.accuracy
    assert "has 0 runs" in command("runs", "--out", "nowhere").stderr
