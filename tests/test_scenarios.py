"""Task-incremental and domain-incremental learning."""

import math
import shutil

import numpy as np
import pytest
import torch
from helpers import METHODS, SHARED, needs_shared, write_class
from PIL import Image, ImageOps

import hidekit
from hidekit import HidekitError, probes
from hidekit.data import domains
from hidekit.data.division import load_stream
from hidekit.data.folders import read_folder
from hidekit.runs.config import configure

LOOKS = {"photo": lambda picture: picture, "negative": ImageOps.invert}


def write_domains(root, layout="{split}/{domain}/{name}"):
    for domain, look in LOOKS.items():
        for pattern, name in enumerate(("cat", "dog", "eel")):
            for seed, split in enumerate(("train", "test")):
                folder = root / layout.format(split=split, domain=domain, name=name)
                write_class(folder, pattern, 10, seed)
                for file in folder.iterdir():
                    look(Image.open(file)).save(file)
    return root


@pytest.fixture(scope="module")
def by_domain(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("domains")
    settings = {key: value for key, value in tiny.items() if key != "tasks"}
    return settings | {"data": write_domains(folder / "data"), "scenario": "domain", "out": folder}


def stream(data, **settings):
    return load_stream(configure(data=data, **{"scenario": "domain"} | settings))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_domains_and_names_classes_alone(by_domain, method):
    run = hidekit.run(**by_domain, method=method, head_lr=0.03)
    assert (sorted(run.classes), sorted(run.record["domains"])) == (
        ["cat", "dog", "eel"],
        sorted(LOOKS),
    )
    table = run.predict(by_domain["data"] / "test")
    right = [path.split("/")[-2] == label for path, label in table[["path", "label"]].to_numpy()]
    assert 100 * np.mean(right) == pytest.approx(run.faa)
    assert (run.accuracy[0][0] if method == "finetune" else run.faa) > 100 / 3  # It may forget all.


def test_a_classs_probability_is_the_sum_over_domains(by_domain):
    run = hidekit.run(**by_domain)
    test = run._stream.test
    pairs = run._model.prediction(test.images).logits.softmax(1)
    found = run.logits([image.decode() for image in test.images]).softmax(1)
    torch.testing.assert_close(found, pairs[:, :3] + pairs[:, 3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", ["{domain}/{split}/{name}", "wrapper/{split}/{domain}/{name}"])
def test_the_split_may_lie_above_or_inside_the_domains(by_domain, tmp_path, layout):
    root = write_domains(tmp_path / "other", layout)
    (root / ".DS_Store").write_bytes(b"\0")
    clean = stream(by_domain["data"])
    for data in (root, shutil.make_archive("zipped", "zip", root)):
        assert (stream(data).train.digest, stream(data).test.digest) == (
            clean.train.digest,
            clean.test.digest,
        )


def test_domains_without_a_split_hold_out_a_fifth(by_domain):
    found = stream(by_domain["data"] / "train")
    assert (len(found.train), found.test.labels.bincount().tolist()) == (48, [2] * 6)


def test_bad_domains_name_their_cause(by_domain, tmp_path):
    data = shutil.copytree(by_domain["data"] / "train", tmp_path / "data")
    for wrong, settings, message in [
        (data, {"tasks": 3}, "one task for each of its 2 domains"),
        (data / "photo", {}, "needs <domain>/<class>/ folders"),
        ("digits", {}, "digits has no domains"),
        ("digits+mnist", {}, "digits has no domains"),
    ]:
        with pytest.raises(HidekitError, match=message):
            stream(wrong, **settings)
    shutil.rmtree(data / "photo" / "eel")
    with pytest.raises(HidekitError, match="these lack: photo/eel"):
        stream(data)


def test_rotated_digits_bring_their_scenario_and_share_no_image():
    found = load_stream(configure(data="rotated-digits"))
    names = [image.name for image in found.train.images + found.test.images]
    assert (len(set(names)), found.task_sizes) == (len(names), [10] * 4)
    assert found.classes == found.classes[:10] * 4


@needs_shared
def test_the_superclasses_hold_each_class_of_cifar_100_once():
    fine, _ = read_folder(SHARED / "data" / "cifar100-subset.zip")
    grouped = domains.superclasses({name: [name] for name in fine})
    assert sorted(name for (name,) in grouped.values()) == sorted(fine)


@pytest.mark.parametrize("method", ["hide", "sprompt++", "l2p", "apg", "lda"])
def test_a_given_task_confines_the_answer_to_its_classes(trained, method):
    unknown, run = trained.vary(method=method), trained.vary(method=method, scenario="task")
    test = run._stream.test
    pictures = [image.decode() for image in test.images]
    logits = run.logits(pictures, task=(test.tasks + 1).tolist())
    assert torch.equal(logits.isfinite(), torch.arange(6) // 2 == test.tasks[:, None])
    assert 100 * (logits.argmax(1) == test.labels).double().mean() == pytest.approx(run.faa)
    assert run.faa > unknown.faa or run.faa == 100
    assert run.record["task_accuracy"] == 100
    assert set(run.predict(pictures, task=2)["label"]) <= set(run.classes[2:4])


def test_the_task_is_asked_for_exactly_where_it_is_given(trained):
    run, data = trained.vary(scenario="task"), trained.config.data
    assert run.folder.name.split("-")[1] == trained.folder.name.split("-")[1], "no new training"
    for task in (None, 0, 4, [1, 2], "one"):
        with pytest.raises(HidekitError, match="give task, from 1 to 3"):
            run.predict(data, task=task)
    with pytest.raises(HidekitError, match="Only a run with scenario=task"):
        trained.predict(data, task=1)


def test_the_decomposition_of_each_scenario_on_a_worked_example():
    routing, labels, owners = np.log([[0.2, 0.8]]), [0], [0, 0, 1, 1]
    own, routed = np.log([[0.3, 0.1, 0.2, 0.4]]), np.log([[0.25, 0.05, 0.3, 0.4]])
    given, domain = (
        probes.decompose(routing, own, routed, labels, owners, scenario=scenario)
        for scenario in ("task", "domain")
    )
    wtp, names = -math.log(0.75), ["H_WTP", "H_TII", "H_TAP", "bound", "correct"]
    assert given[names].tolist() == pytest.approx([wtp, 0, wtp, wtp, 100])
    bound = wtp + math.log(5) + math.log(2)
    assert domain[names].tolist() == pytest.approx([wtp, math.log(5), -math.log(0.55), bound, 100])
    assert domain["correct despite the wrong task"] == 100


@pytest.mark.parametrize("scenario", ["task", "domain"])
def test_probes_and_widgets_agree_with_the_run(trained, by_domain, scenario):
    run = trained.vary(scenario="task") if scenario == "task" else hidekit.run(**by_domain)
    parts, table = probes.decomposition(run), probes.predictions(run)
    assert parts["correct"] == pytest.approx(run.faa)
    assert parts.iloc[4:8].sum() == pytest.approx(100)
    assert 100 * table.eval("label == predicted").mean() == pytest.approx(run.faa)
    last = probes.inspect_image(run, len(table) - 1)
    assert [last.label, last.predicted] == table.iloc[-1][["label", "predicted"]].tolist()
    assert probes.batch_dependence(run, batch_sizes=[8])["accuracy"].tolist() == pytest.approx(
        [run.faa] * 3
    )
    explorer = hidekit.widgets.EmbeddingExplorer(run)
    explorer.controls["task"].value = 2
    explorer.wait()
    assert explorer._view.png
    panel = hidekit.widgets.AblationPanel(run)
    panel.controls["head"].value = "lda"
    assert panel.record["accuracy"] == run.vary(head="lda").accuracy
