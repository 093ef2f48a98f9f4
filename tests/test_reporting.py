"""What a paper reports: costs, classes, tables and citations."""

import re
import tomllib

import pytest
import torch
from helpers import METHODS, ROOT
from sklearn.metrics import confusion_matrix, recall_score

import hidekit
from hidekit import figures, probes
from hidekit.figures.citations import PAPERS
from hidekit.runs.config import configure
from hidekit.runs.measuring import measure

WIDTH, CLASSES = 32, 6
HEAD = 2 * (WIDTH + 1)  # One task's rows.


def measured(tiny, **settings):
    config = configure(**tiny | settings)
    return measure(config.method_class, config)


@pytest.mark.parametrize(
    ("settings", "training", "test"),
    [
        ({"method": "lda"}, 1, 1),
        ({"method": "lda", "precision": "bf16"}, 1, 1),
        ({"method": "hide"}, 2 + 2, 2),
        ({"method": "coda", "query": "augmented"}, 2 * 2, 2),
        ({"method": "inflora"}, 2 + 2, 1),
        ({"method": "finetune"}, 2, 1),
    ],
)
def test_passes_are_those_of_the_methods_definition(tiny, settings, training, test):
    cost = measured(tiny, epochs=2, **settings)
    assert (cost["training_passes"], cost["test_passes"]) == pytest.approx((training, test))


def test_a_pass_for_every_task_is_counted(tiny):
    assert measured(tiny, method="ease", epochs=1)["test_passes"] == pytest.approx(tiny["tasks"])


def test_parameters_and_bytes_follow_from_the_shapes(tiny):
    linear, means = measured(tiny, method="linear", epochs=1), measured(tiny, method="ncm")
    assert (linear["trained_parameters"], linear["kept_bytes"]) == (HEAD, 4 * 3 * HEAD)
    assert (means["trained_parameters"], means["kept_bytes"]) == (0, 4 * CLASSES * WIDTH)
    prefix, key = 2 * 2 * 5 * WIDTH, WIDTH
    assert measured(tiny, epochs=1)["trained_parameters"] == prefix + key + HEAD


def test_resources_of_a_users_class_ignore_the_caches_and_this_process(tiny, tmp_path):
    class Mine(hidekit.Method):
        def learn(self, task):
            groups = task.by_class(self.features(task.images))
            self.append("means", torch.stack([rows.mean(0) for rows in groups]))

        def score(self, features):
            return -torch.cdist(features, self.kept["means"])

    run = hidekit.run(**tiny, method=Mine)
    before, ballast = sorted(tmp_path.rglob("*")), torch.ones(300_000_000)
    cost = probes.resources(run)
    assert (cost["training_passes"], cost["test_passes"]) == pytest.approx((1, 1))
    assert 5e7 < cost["peak_bytes"] < ballast.nbytes
    assert sorted(tmp_path.rglob("*")) == before

    table = figures.cost_table({"Mine": run}, {"Mine": cost})
    assert table.data.loc[0, ["FAA mean", "Kept (MB)"]].tolist() == [run.faa, 4 * 6 * WIDTH / 1e6]
    with pytest.raises(hidekit.HidekitError, match=r"probes\.resources of a run of Other"):
        figures.cost_table({"Mine": run, "Other": run}, {"Mine": cost})


def test_classes_agree_with_scikit_learn(trained):
    images, names = probes.predictions(trained), trained.classes
    true, predicted = images["label"], images["predicted"]
    counts, each = probes.class_confusion(trained), probes.class_accuracy(trained)
    assert counts.to_numpy().tolist() == confusion_matrix(true, predicted, labels=names).tolist()
    assert list(counts.index) == list(counts.columns) == each["class"].tolist() == names
    recall = recall_score(true, predicted, labels=names, average=None)
    assert each["accuracy"].tolist() == pytest.approx(100 * recall)
    assert each.groupby("task")["accuracy"].mean().tolist() == pytest.approx(trained.accuracy[-1])


def test_the_main_table_has_the_first_methods_gain_and_its_citations(tiny, trained):
    rival = hidekit.run(**tiny, method="ranpac-frozen")
    table = figures.results_table({"Ours": trained, "Rival": [rival]})
    gain = hidekit.compare(trained, rival)
    cell = f"{trained.faa - rival.faa:+.1f} ({gain['low']:+.1f} to {gain['high']:+.1f})"
    assert table.cells["Gain in FAA"].tolist() == ["–", cell]
    assert "these two runs only" in table.note
    keys = re.findall(r"@inproceedings{(\w+),", figures.bibtex(table))
    assert keys == ["wang2023hide", "mcdonnell2023ranpac"]


def test_every_published_method_has_its_paper():
    cited = {method for paper in PAPERS for method in paper.methods}
    assert set(METHODS) ^ cited == {"linear", "ncm", "lda", "finetune", "joint"}


def test_the_citation_file_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()
