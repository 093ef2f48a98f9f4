"""What every method promises: per-image predictions, no look ahead, no need for old images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import LEARNERS, write_class, write_data
from PIL import Image

import hidekit
from hidekit.data.files import image_files
from hidekit.data.images import Image as Handle
from hidekit.methods.base import learn_task
from hidekit.runs.engine import Job

every_method = pytest.mark.parametrize("method", LEARNERS)
continual_methods = pytest.mark.parametrize("method", [m for m in LEARNERS if m != "joint"])


def images_of(run):
    return list(image_files(Path(run.config.data) / "test"))


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


@every_method
def test_logits_ignore_batch_size_order_and_neighbours(trained, method):
    run = trained.vary(**LEARNERS[method])
    files = images_of(run)
    alone = run.logits(files, batch_size=1)
    assert len(files) > 64
    assert alone.nan_to_num(neginf=0).std(0).min() > 1e-3, "the logits must depend on the image"
    for size in (2, 7, 64):
        torch.testing.assert_close(run.logits(files, batch_size=size), alone, atol=1e-4, rtol=0)
    order = np.random.default_rng(0).permutation(len(files))
    shuffled = run.logits([files[i] for i in order], batch_size=7)
    torch.testing.assert_close(shuffled, alone[order], atol=1e-4, rtol=0)
    noise = list(np.random.default_rng(0).integers(0, 256, (6, 20, 30, 3), dtype=np.uint8))
    torch.testing.assert_close(run.logits([*noise, files[0]])[-1], alone[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "method",
    ["hide", "hide-lora", "l2p", "dualprompt", "coda", "apg", "ranpac", "inflora", "finetune"],
)
def test_half_precision_ignores_batch_size_and_stays_near_fp32(trained, method):
    full, files = trained.vary(**LEARNERS[method]), images_of(trained)[::6]
    run = full.vary(precision="bf16")
    assert run.record["precision"] == "bf16"
    assert torch.equal(run.logits(files, batch_size=1), run.logits(files[::-1], 7).flip(0))
    assert run.faa == pytest.approx(full.faa, abs=10)


@continual_methods
def test_a_later_tasks_images_change_nothing_learned_before_it(tiny, tmp_path, states, method):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    settings = tiny | {"data": data} | LEARNERS[method]
    first = hidekit.run(**settings, out=tmp_path / "first")
    write_class(data / "train" / first.classes[-1], pattern=99, count=15)
    second = hidekit.run(**settings, out=tmp_path / "second")
    assert [same(a, b) for a, b in zip(states[:3], states[3:], strict=True)] == [True, True, False]
    assert first.accuracy[:2] == second.accuracy[:2]


@pytest.mark.parametrize("ensemble", ["mean", "sum", "none"])
def test_earlier_prompts_never_change(tiny, states, ensemble):
    hidekit.run(**tiny, ensemble=ensemble)
    for task, state in enumerate(states):
        for part in ("prompt", "own", "key", "weight"):
            name = f"learned.{task}.{part}"
            assert torch.equal(state[name], states[-1][name])
    assert not torch.equal(states[-1]["learned.0.prompt"], states[-1]["learned.1.prompt"])


@continual_methods
def test_learning_a_task_reads_no_other_tasks_images(trained, tmp_path, monkeypatch, method):
    config = hidekit.runs.config.configure(**trained.config.changes() | LEARNERS[method])
    job, asked = Job(config, tmp_path), set()
    features, decode = job.bank._features, Handle.decode

    def spy(images, *rest):
        asked.update(image.key for image in images)
        return features(images, *rest)

    monkeypatch.setattr(job.bank, "_features", spy)
    monkeypatch.setattr(Handle, "decode", lambda image: asked.add(image.key) or decode(image))
    kept = {}
    for task in map(job.stream.task, range(3)):
        asked.clear()
        kept = learn_task(job._instance(kept, task.index), task)
        assert asked == {image.key for image in task.images}


@every_method
def test_a_reloaded_model_needs_no_bank_and_no_data(tiny, tmp_path, method):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    run = hidekit.run(**tiny | {"data": data} | LEARNERS[method], out=tmp_path / "runs")
    test = run._stream.test
    pictures = [image.decode() for image in test.images]
    before = run._model.prediction(test.images).logits
    moved = shutil.move(run.folder, tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "runs")
    shutil.rmtree(data)
    after = hidekit.load(moved).logits(pictures)
    torch.testing.assert_close(after, before, atol=1e-4, rtol=0)
    assert 100 * (after.argmax(1) == test.labels).double().mean() == pytest.approx(run.faa)


@pytest.mark.parametrize(
    "change",
    [
        *LEARNERS.values(),
        {"statistics": "variance"},
        {"statistics": "centroids"},
        {"router": "lda", "head": "lda"},
        {"cr_form": "paper", "tii_head": "mlp"},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["one image", "identical images", "all the same"])
def test_degenerate_classes_give_finite_results(tiny, tmp_path, kind, change):
    data = write_data(tmp_path / "data", "abcdef", train=1, test=2)
    for file in list(data.glob("train/*/00.png")):
        if kind == "all the same":
            Image.new("RGB", (16, 16), "grey").save(file)
        for copy in range(0 if kind == "one image" else 4):
            shutil.copy(file, file.with_name(f"copy{copy}.png"))
    run = hidekit.run(**tiny | {"data": data} | change)
    logits = run.logits(data / "test")  # S-Prompt rules out other tasks' classes with -inf.
    assert logits.isfinite().sum(1).unique().tolist() == [2 if run.config.head == "per-task" else 6]
    assert np.isfinite([run.faa, run.caa, run.ffm]).all()


@every_method
def test_every_method_learns(trained, method):
    run = trained.vary(**LEARNERS[method])
    assert run.faa > 2 * 100 / 6
    assert [len(row) for row in run.accuracy] == [1, 2, 3]
