import linecache

import pytest
import torch
from helpers import write_class

import hidekit
from hidekit import HidekitError
from hidekit.methods import fingerprint
from hidekit.runs import store

CELL = """
import torch, hidekit
from torch.nn.functional import cross_entropy, normalize

POWER, SHIFT = 1, torch.zeros(1)

def squash(features, eps=1e-6):
    return normalize(features + SHIFT, eps=eps) ** POWER

class Mine(hidekit.Method):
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


def test_the_same_code_has_the_same_name_in_any_cell():
    moved = "\n\n# A remark.\nfeatures = kept = rows = 3\n" + CELL
    assert fingerprint.name_of(define()["Mine"]) == fingerprint.name_of(
        define(moved, "<cell 9>")["Mine"]
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("rows.mean(0)", "rows.sum(0)"),
        ("(head, 0.01)", "(head, 0.02)"),
        ("length = 2", "length = 3"),
        ("features + SHIFT", "features - SHIFT"),
        ("eps=1e-6", "eps=1e-5"),
        ("POWER, SHIFT = 1,", "POWER, SHIFT = 3,"),
        ("torch.zeros(1)", "torch.ones(1)"),
        ("cross_entropy, normalize", "nll_loss as cross_entropy, normalize"),
    ],
)
def test_any_change_to_what_a_method_reads_gives_it_a_new_name(old, new):
    assert old in CELL
    assert fingerprint.name_of(define()["Mine"]) != fingerprint.name_of(
        define(CELL.replace(old, new))["Mine"]
    )


def test_a_change_in_the_users_own_module_gives_a_new_name(tmp_path, monkeypatch):
    (tmp_path / "my_tools.py").write_text("def scale(x):\n    return SIZE * x\nSIZE = 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    space = define("import my_tools" + CELL.replace("+ SHIFT", "+ my_tools.scale(SHIFT)"))
    before = fingerprint.name_of(space["Mine"])
    space["my_tools"].SIZE = 3
    assert fingerprint.name_of(space["Mine"]) != before


def test_changed_code_never_gets_the_stored_run(tiny):
    space = define()
    first = hidekit.run(**tiny, method=space["Mine"])
    space["POWER"] = 3
    second = hidekit.run(**tiny, method=space["Mine"])
    assert second.folder != first.folder
    assert hidekit.figures.results_frame([first, second])["method"].nunique() == 2
    with pytest.raises(HidekitError, match="code of Mine has changed; give the class"):
        first.vary(seed=1)
    with pytest.warns(UserWarning, match="changed since this run"):
        first.predict(tiny["data"])
    fingerprint.DEFINED.clear()
    assert hidekit.load(first.folder).faa == first.faa
    with pytest.raises(HidekitError, match="your own method Mine; define it"):
        hidekit.load(first.folder).predict(tiny["data"])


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
