"""Writing and running a method of one's own: the toolkit, files of settings and the callback."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, flags, tiny_vit
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import hidekit
from hidekit import figures
from hidekit.backbone.bank import Bank
from hidekit.cli.commands import app
from hidekit.data.division import load_stream
from hidekit.methods import fingerprint
from hidekit.methods.toolkit import has_images
from hidekit.runs import store
from hidekit.runs.config import configure


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """The example's file in the working folder, as in a new process."""
    shutil.copy(ROOT / "examples" / "mine.py", tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def forget():
        sys.modules.pop("mine", None)
        monkeypatch.setattr(fingerprint, "DEFINED", [])

    forget()
    yield forget
    sys.modules.pop("mine", None)


@pytest.fixture
def bare(tiny):
    """A method with nothing learned, and its first task."""
    config = configure(**tiny)
    return hidekit.Method(config, Bank(config), {}, [2]), load_stream(config).task(0)


def command(*words):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False).stdout


def record(*words):
    return json.loads(command("run", "--json", *words))


def test_lora_equals_timm_with_merged_weights(bare):
    method, task = bare
    pixels, lora = method.pixels(task.images[:3]), method.new_lora(3)
    assert torch.equal(method.backbone(pixels, edit=method.lora(lora)), method.backbone(pixels))
    lora, vit = 0.2 * torch.randn_like(lora), tiny_vit()
    for block, (key_down, key_up, value_down, value_up) in zip(vit.blocks, lora, strict=True):
        block.attn.qkv.weight.data[32:] += torch.cat([key_up.T @ key_down, value_up.T @ value_down])
    expected = vit((pixels - method.backbone.mean) / method.backbone.std)
    actual = method.backbone(pixels, edit=method.lora(lora))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_is_the_manuals_formula(bare):
    method, task = bare
    pixels, adapter = method.pixels(task.images[:3]), torch.randn_like(method.new_adapter(3, 1))

    def edit(block, site, x, y):
        if (block, site) != (0, "mlp"):
            return y
        return y + F.relu(F.layer_norm(x, [32]) @ adapter[0, 0].T) @ adapter[0, 1]

    actual = method.backbone(pixels, edit=method.adapter(adapter))
    torch.testing.assert_close(actual, method.backbone(pixels, edit=edit))
    assert not torch.allclose(actual, method.backbone(pixels))


def test_gaussians_have_the_classes_moments_and_their_head_tells_them_apart(bare):
    method, task = bare
    features = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
    features += 5 * task.labels[:, None]
    method.keep_gaussians(task, features)
    classes = method.gaussians()
    for samples, rows in zip(classes.sample(40_000), task.by_class(features), strict=True):
        torch.testing.assert_close(samples.mean(0), rows.mean(0), atol=0.05, rtol=0)
        torch.testing.assert_close(samples.T.cov(), rows.T.cov(), atol=0.1, rtol=0)
    head = method.fit_head(classes, steps=30)
    assert torch.equal(F.linear(features, *head).argmax(1), task.labels)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda method, _: method.new_lora(2, blocks=4), "1 to 3 blocks"),
        (lambda method, _: method.lora(method.new_adapter(2)), r"not \[3, 2, 2, 32\]"),
        (lambda method, _: method.gaussians(), "call keep_gaussians"),
        (lambda method, task: method.keep_gaussians(task, torch.ones(2, 3)), "task's 24 images"),
    ],
)
def test_the_toolkit_names_a_mistake(bare, call, message):
    with pytest.raises(hidekit.HidekitError, match=message):
        call(*bare)


def test_only_a_method_that_keeps_pixels_is_marked(tiny, trained, mine):
    replay = record(*flags(tiny), "--method", "mine:Replay", "--set", "epochs=1")
    assert replay["stores_images"] and not trained.record["stores_images"]
    kept = store.read_model(Path(replay["run_dir"]))[0]
    assert kept["pixels"].shape == (6 * 5, 3, 16, 16)
    assert kept["labels"].tolist() == sorted(5 * list(range(6)))
    table = figures.results_table({"Replay": replay, "HiDe": trained})
    assert table.cells["Method"].tolist() == ["Replay †", "HiDe"]
    assert has_images({"floats": torch.zeros(2, 3, 16, 16)}, 16)
    assert has_images({"smaller": torch.zeros(2, 8, 8, 3, dtype=torch.uint8)}, 16)
    assert not has_images({"patch embedding": torch.zeros(32, 3, 4, 4)}, 16)


def test_the_command_line_imports_a_class_only_when_told_to(tiny, mine):
    method = "--method", "mine:MergedLoRA"
    first = record(*flags(tiny), *method, "--set", "rank=2", "--write-config", "run.toml")
    assert first["config"]["rank"] == 2 and first["faa"] > 100 / 6 * 2
    mine()
    with pytest.raises(hidekit.HidekitError, match="--method module:MergedLoRA"):
        command("predict", first["run_dir"], tiny["data"])
    assert "mine" not in sys.modules
    assert len(json.loads(command("predict", first["run_dir"], tiny["data"], *method, "--json")))
    with pytest.raises(hidekit.HidekitError, match="is of MergedLoRA, not of Replay"):
        command("predict", first["run_dir"], tiny["data"], "--method", "mine:Replay")
    mine()
    again = record("--config", "run.toml", "--set", "device=cpu")
    assert again["id"] != first["id"]
    assert all(again[key] == first[key] for key in ("config", "accuracy", "losses"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("yours:A", "Could not import yours"),
        ("mine.py:Replay", "without .py"),
        ("mine:F", "no subclass"),
        ("../mine:Replay", "as module:Class"),
        ("__main__:A", "notebook or a script"),
    ],
)
def test_a_class_that_cannot_be_imported_is_named(mine, name, message):
    with pytest.raises(hidekit.HidekitError, match=message):
        command("run", "--method", name)


def test_a_runs_file_gives_that_run_and_flags_overrule_it(trained, tmp_path):
    trained.write_config("run.toml")
    shutil.copytree(trained.folder, tmp_path / "runs" / trained.folder.name)
    assert record("--config", "run.toml")["id"] == trained.record["id"]
    settings = tomllib.loads((tmp_path / "run.toml").read_text())
    assert hidekit.run(**settings).record["id"] == trained.record["id"]
    other = record("--config", "run.toml", "--method", "ncm", "--protocol", "B4-T1")
    assert (other["config"]["method"], other["task_sizes"]) == ("ncm", [4, 2])


def test_a_sweep_reads_lists_from_its_file(tiny, tmp_path):
    lines = [f"{key} = {json.dumps(value)}" for key, value in tiny.items()]
    lines += ['method = ["ncm", "lda"]', "seed = [7, 8, 9]", "class_order = [5, 4, 3, 2]"]
    (tmp_path / "grid.toml").write_text("\r\n".join(lines), "utf-8-sig")
    shown = command("sweep", "--config", "grid.toml", "--seed", "0,1", "--set", "tasks=2")
    rows = [line.split()[:2] for line in shown.splitlines()[1:]]
    assert rows == [["ncm", "0"], ["ncm", "1"], ["lda", "0"], ["lda", "1"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Could not read"),
        ("# lr = 1", "has no settings"),
        ("lr = ", "not valid TOML"),
        ("[run]\nlr = 1", r"table \[run\]"),
        ("lrr = 1", "Unknown setting 'lrr'"),
        ('out = "elsewhere"', "Unknown setting 'out'"),
        ("lr = [1, 2]", "lr must be"),
    ],
)
def test_a_bad_file_of_settings_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "run.toml").write_text(text)
    with pytest.raises(hidekit.HidekitError, match=message):
        command("run", "--config", "run.toml")


def test_the_callback_gets_what_the_record_holds_as_it_comes(tiny, tmp_path):
    events = []

    def note(event):
        assert not list(tmp_path.glob("runs/*/record.json"))
        events.append(event)

    run = hidekit.run(**tiny, method="linear", epochs=2, callback=note)
    order = [(event["task"], event.get("epoch")) for event in events]
    assert order == [(task, epoch) for task in (1, 2, 3) for epoch in (1, 2, None)]
    assert {event["run"] for event in events} == {run.record["id"]}
    losses = [event["training/cross-entropy"] for event in events if "epoch" in event]
    assert losses == run.history["loss"].tolist()
    assert events[2]["faa"] == run.accuracy[0][0]
    assert (events[-1]["faa"], events[-1]["ffm"]) == (run.faa, run.ffm)


def test_tensorboard_gets_each_run_of_a_sweep(tiny, tmp_path):
    board = hidekit.TensorBoard("logs")
    table = hidekit.sweep(**tiny, method="linear", epochs=2, seed=[0, 1], callback=board)
    for run in map(hidekit.load, table["run_dir"]):
        read = EventAccumulator(str(tmp_path / "logs" / run.record["id"])).Reload()
        curve = {point.step: point.value for point in read.Scalars("metrics/faa")}
        assert curve == pytest.approx({len(row): sum(row) / len(row) for row in run.accuracy})
        losses = [point.value for point in read.Scalars("task 3/training/cross-entropy")]
        assert losses == pytest.approx(run.history.query("task == 3")["loss"].tolist())
    with pytest.raises(hidekit.HidekitError, match="needs on=here"):
        hidekit.sweep(**tiny, callback=board, on="slurm")
