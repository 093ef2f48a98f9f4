import linecache
import shutil

import pytest
import torch
from helpers import ROOT, python, write_class

import hidekit
from hidekit import HidekitError
from hidekit.methods import fingerprint
from hidekit.methods.hide import prompts
from hidekit.runs import store
from hidekit.runs.config import configure

CELL = """
import torch, hidekit
from torch.nn.functional import cross_entropy, normalize

POWER, SHIFT = 1, torch.zeros(1)

def squash(features, eps=1e-6):
    return normalize(features + SHIFT, eps=eps) ** POWER

class Mine(hidekit.Method):
    version = 1
    length = 2

    def learn(self, task):
        shape = 1, 2, 2, self.length, self.backbone.width
        prefix = self.kept.get("prefix", torch.rand(shape)).to(device := self.backbone.device)
        head = torch.zeros(self.backbone.width, len(task.classes), device=device)
        loss = lambda pixels, labels: cross_entropy(self.backbone(pixels, prefix) @ head, labels)
        self.train(task, loss, (prefix, 0.001), (head, 0.01))
        self.kept["prefix"] = prefix
        groups = task.by_class(self.features(task.images))
        self.append("means", torch.stack([rows.mean(0) for rows in groups]))

    def features(self, images):
        prefix = self.kept["prefix"].to(self.backbone.device)
        return self.extract(images, lambda pixels: self.backbone(pixels, prefix))

    def score(self, features):
        return squash(features) @ squash(self.kept["means"]).T
"""


@pytest.fixture(autouse=True)
def new_kernel(monkeypatch):
    monkeypatch.setattr(fingerprint, "DEFINED", [])


def define(cell=CELL, file="<cell 1>"):
    space = {"__name__": "__main__"}
    linecache.cache[file] = (
        len(cell),
        None,
        cell.splitlines(keepends=True),
        file,
    )  # As IPython does.
    exec(compile(cell, file, "exec"), space)
    return space


def test_a_method_from_a_cell_resumes_and_is_audited_compared_and_exported(
    tiny, trained, monkeypatch
):
    whole, write = hidekit.run(**tiny, method=define()["Mine"], out="whole"), store.write_model

    def interrupt(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write_model", interrupt)
        hidekit.run(**tiny, method=define()["Mine"])
    run = hidekit.run(**tiny, method=define()["Mine"])
    assert run.accuracy == whole.accuracy
    assert run.faa > 2 * 100 / 6
    torch.testing.assert_close(
        *(store.read_model(r.folder)[0] for r in (run, whole)), atol=0, rtol=0
    )
    assert hidekit.probes.batch_dependence(run, batch_sizes=[7])["changed"].max() == 0
    plot = hidekit.figures.methods_plot([trained, run])
    table = next(f for f in hidekit.figures.export(plot, "both") if f.suffix == ".csv")
    assert ",Mine," in table.read_text()
    write_class(table.parent / "new" / "extra", pattern=40, count=10)
    assert run.learn("new").classes[-1] == "extra"


UNVERSIONED = CELL.replace("    version = 1\n", "")


def test_without_a_version_every_call_trains_afresh_and_no_run_is_lost(tiny, capsys):
    space = define(UNVERSIONED)
    first, same = (hidekit.run(**tiny, method=space["Mine"]) for _ in range(2))
    assert "declare `version = 1`" in capsys.readouterr().err
    space["POWER"] = 0  # Every image then has the same features.
    changed = first.vary()
    assert len({first.folder, same.folder, changed.folder}) == 3
    assert first.accuracy == same.accuracy != changed.accuracy
    assert len({run.config.method for run in (first, same, changed)}) == 1
    fingerprint.DEFINED.clear()
    assert hidekit.load(first.folder).faa == first.faa
    with pytest.raises(HidekitError, match="your own method Mine; define it"):
        hidekit.load(first.folder).predict(tiny["data"])


def test_a_stopped_run_without_a_version_resumes_by_its_folder(tiny, tmp_path, monkeypatch, capsys):
    mine, write, stages = define(UNVERSIONED)["Mine"], store.write_model, []

    def stop_once(folder, state, history):
        write(folder, state, history)
        stages.append(len(history))
        if stages == [1]:
            raise KeyboardInterrupt

    monkeypatch.setattr(store, "write_model", stop_once)
    with pytest.raises(KeyboardInterrupt):
        hidekit.run(**tiny, method=mine)
    (folder,) = tmp_path.glob("runs/Mine*")
    assert f"resume={str(folder)!r}" in capsys.readouterr().err
    with pytest.raises(HidekitError, match="not the folder of a run with these settings"):
        hidekit.run(**tiny, method=mine, seed=1, resume=folder)
    assert hidekit.run(**tiny, method=mine, resume=folder).folder == folder
    assert stages == [1, 2, 3]


def test_a_version_and_the_source_text_find_a_stored_run(tiny):
    first = hidekit.run(**tiny, method=define()["Mine"])
    moved = define("\n\nrows = 3\n" + CELL, "<cell 9>")["Mine"]
    assert hidekit.run(**tiny, method=moved).folder == first.folder
    assert hidekit.run(**first.record["config"]).folder == first.folder
    for edit in [("version = 1", "version = 2"), ("rows.mean(0)", "rows.sum(0)")]:
        assert fingerprint.name_of(define(CELL.replace(*edit))["Mine"]) != first.config.method
    del fingerprint.DEFINED[:2]
    with pytest.warns(UserWarning, match="changed since this run"):
        first.predict(tiny["data"])


def test_classes_of_one_text_stay_apart_and_may_change_their_globals(tiny):
    seen = []

    def make(sign):
        class Signed(hidekit.Method):
            def learn(self, task):
                seen.append(task.index)
                groups = task.by_class(self.features(task.images))
                self.append("means", torch.stack([rows.mean(0) for rows in groups]))

            def score(self, features):
                return sign * torch.cdist(features, self.kept["means"])

        return Signed

    table = hidekit.sweep(**tiny, method=[make(-1), make(1)], seed=[0, 1])
    assert (table["faa"] > 100 / 6).tolist() == [True, True, False, False]
    assert len(seen) == 12


@pytest.mark.sees_patches
def test_a_patched_method_neither_takes_nor_leaves_a_stored_run(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hidekit.HiDe, "regulariser", lambda self, features, _: features.sum())
        patched = hidekit.run(**tiny)
        assert configure(method="l2p").method == "l2p"
    usual = hidekit.run(**tiny)
    assert (patched.config.method, usual.config.method) == ("hide@edited", "hide")
    with pytest.warns(UserWarning, match="changed since this run"):
        assert not torch.equal(patched.prompts, usual.prompts)
    monkeypatch.setattr(prompts, "cr_code", lambda features, *_: features.sum())
    assert torch.equal(usual.vary().prompts, patched.prompts)


def test_an_edited_file_marks_the_methods_that_use_it(tmp_path):
    package = shutil.copytree(ROOT / "hidekit", tmp_path / "hidekit")
    with (package / "methods" / "hide" / "tii.py").open("a") as file:
        file.write("EDIT = 1\n")
    script = "from hidekit.methods import method_name as name; print(name('hide'), name('l2p'))"
    assert python("-c", script, env={"PYTHONPATH": str(tmp_path)}).stdout == "hide@edited l2p\n"


def test_the_methods_files_are_declared_released():
    assert not fingerprint._edited_files, "If no number changed, run: python -m hidekit.methods"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["means"]).T', '["means"])[:1].T', r"Mine.score must give \[24, 2\].* not \[24, 1\]"),
        ("POWER, SHIFT = 1,", "POWER, SHIFT = 0.5,", "gave NaN"),
        ('["prefix"] = prefix', ".update(prefix=prefix, n=3)", "these are not: n"),
        ("def score", "def scores", "must define score"),
        ("(hidekit.Method)", "", "must be a subclass of hidekit.Method"),
    ],
)
def test_a_mistake_in_a_method_is_named(tiny, old, new, message):
    with pytest.raises(HidekitError, match=message):
        hidekit.run(**tiny, method=define(CELL.replace(old, new))["Mine"])
