"""Everything on a stand-in for CUDA: where tensors are, and when the host would wait."""

import pytest
import standin
import torch
from helpers import LEARNERS, write_class
from test_own_method import define
from test_variants import NearestHead, NearestRouter, Spread

import hidekit
from hidekit import probes, widgets
from hidekit.core.hardware import send
from hidekit.methods import trainer
from hidekit.methods.optimiser import Log, Optimiser
from hidekit.runs.config import configure

CASES = LEARNERS | {c.__name__: {"method": c} for c in (Spread, NearestRouter, NearestHead)}
CASES["released"] = {"recipe": "released", "epochs": 1, "batch_size": 12, "accumulate": 2}
CASES["apg-distorted"] = {"method": "apg", "distort": True, "crop": 0.5}
CASES["fast"] = {"recipe": "fast", "router": "lda", "head": "lda"}


@pytest.fixture
def device(monkeypatch):
    with standin.install(monkeypatch) as mode:
        yield mode


@pytest.fixture(scope="module")
def there(tiny, tmp_path_factory):
    return tiny | {"device": "auto", "epochs": 2, "out": tmp_path_factory.mktemp("runs")}


def test_the_stand_in_refuses_and_counts_what_cuda_would(device):
    here, sent = torch.ones(3), torch.ones(3).to("cuda")
    assert (sent + torch.tensor(1)).exp()[1:].is_cuda
    for mistake in (
        lambda: here + sent,
        lambda: torch.cat([sent, here]),
        lambda: here[sent.long()],
        lambda: sent.numpy(),
        lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()
    device.counts.clear()
    assert float(send(here, standin.CUDA).sum()) == sent.cpu().sum() == 3
    assert device.counts == {"uploads": 1, "bytes": 12, "downloads": 1, "waits": 2}


@pytest.mark.parametrize("name", [*CASES, "own"])
def test_a_method_learns_saves_loads_and_predicts_without_a_wait_in_a_step(
    there, device, monkeypatch, tmp_path, name
):
    settings = there | (CASES.get(name) or {"method": define()["Mine"]}) | {"out": tmp_path}
    augment, step, begun, waits = trainer.augment, Optimiser.step, [], []

    def begin(pixels, *rest):
        assert pixels.is_cuda
        begun.append(device.counts["waits"])
        return augment(pixels, *rest)

    def end(*given):
        result = step(*given)
        waits.extend(device.counts["waits"] - begun.pop() for _ in begun[:])
        return result

    monkeypatch.setattr(trainer, "augment", begin)
    monkeypatch.setattr(Optimiser, "step", end)
    run = hidekit.load(hidekit.run(**settings).folder)
    assert run.record["device"] == "stand-in"
    assert bool(waits) == run.config.method_class.trains
    assert (
        not any(waits) or name == "apg-distorted"
    )  # torchvision uploads each operation's numbers.
    logits = run.logits(images := [image.decode() for image in run._stream.test.images])
    assert 100 * (logits.argmax(1) == run._stream.test.labels).double().mean() == pytest.approx(
        run.faa
    )
    assert all(run.features(images[:2], instructed=own).is_cpu for own in (True, False))
    assert probes.cka_by_block(run, 4)["cka"].between(0, 1.001).all()
    if name != "joint":
        write_class(tmp_path / "more" / "new", pattern=40, count=10)
        write_class(tmp_path / "more" / "newer", pattern=77, count=5)
        assert sorted(run.learn(tmp_path / "more").classes[-2:]) == ["new", "newer"]


def test_every_probe_and_widget(there, device):
    run, coda, l2p, apg = (hidekit.run(**there, method=m) for m in ("hide", "coda", "l2p", "apg"))
    others = {"component_attention": coda, "old_prompt_attention": coda}
    others |= {"prompt_selection": l2p, "generated_prompts": apg}
    of_arrays = {"cka", "class_token_map", "decompose", "embed", "prefix_mass", "separation"}
    for name in sorted({*probes.__all__} - of_arrays - {"inspect_image", "separation_by_class"}):
        assert len(getattr(probes, name)(others.get(name, run)))
    assert len(probes.separation_by_class(run, run.classes[:2]))
    features = torch.randn(12, 4).to("cuda")
    assert probes.cka(features, features) == pytest.approx(1)
    pixels = torch.rand(2, 3, 16, 16).to("cuda")
    assert run.module()(pixels).shape == (2, 6)
    panel = widgets.AblationPanel(run)
    panel.controls["statistics"].value, panel.controls["cr"].value = "centroids", False
    panel.train()
    shown = [widgets.EmbeddingExplorer(run), widgets.ImageInspector(run), widgets.LossPanel(apg)]
    shown += [panel, widgets.OldPromptAttention(coda), widgets.MethodComparison([run, coda])]
    assert [widget._message.value for widget in shown if not widget._view.draw] == []


def test_small_images_travel_small(there, device):
    run = hidekit.run(**there | {"image_size": 64, "method": "ncm"})
    bank, images = run._model.bank, run._stream.test.images
    device.counts.clear()
    assert bank.pixels(images).shape == (72, 3, 64, 64)
    assert (device.counts["uploads"], device.counts["bytes"]) == (1, 72 * 3 * 16 * 16)


def test_only_cuda_gets_a_copy_that_does_not_block():
    class Spy:
        def to(self, device, **options):
            return options

    assert send(Spy(), torch.device("mps")) == {}


def test_fused_sgd_survives_a_first_step_that_overflows():
    weight = torch.ones(4, requires_grad=True)
    optimiser = Optimiser([([weight], 0.1)], "fp16", "sgd", fused=True)
    optimiser.step([{"loss": (weight * 1e38).sum()}])
    assert weight.tolist() == [1] * 4
    assert not optimiser.inner.state[weight]["momentum_buffer"].any()
    optimiser.step([{"loss": weight.sum()}])
    assert weight.tolist() == pytest.approx([1 - 0.1 * (1 + 5e-4)] * 4)


def test_a_gpu_job_fails_rather_than_fall_back_to_the_cpu(tiny, monkeypatch):
    monkeypatch.setattr("hidekit.runs.workers.local_gpus", lambda: ["7"])
    table = hidekit.sweep(**tiny | {"device": "auto"}, method="ncm", on="gpus")
    assert "has no cuda" in table["error"][0]


@pytest.mark.parametrize("name", ["joint", "apg-scratch", "ranpac", "hide"])
def test_a_long_task_resumes_at_its_last_epoch_with_the_same_model(tiny, monkeypatch, name):
    settings, epochs, save = tiny | LEARNERS[name], [], Log.save
    whole = hidekit.run(**settings, out="whole")

    def interrupt(self, phase, epoch, *rest, **named):
        save(self, phase, epoch, *rest, **named)
        epochs.append(epoch)
        if len(epochs) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("hidekit.methods.optimiser.SAVE_EVERY", 0)
    monkeypatch.setattr(Log, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hidekit.run(**settings)
    resumed = hidekit.run(**settings)
    assert epochs[:3] == [1, 2, 3]
    assert resumed.history.equals(whole.history)
    assert torch.equal(*(run.logits(tiny["data"]) for run in (resumed, whole)))


def test_check_reports_each_method_and_the_cost_of_a_paper_run(device, monkeypatch):
    from hidekit.runs import check

    speed, small = check._speed, {"depth": 5, "patch_size": 112}
    create = check.timm.create_model
    monkeypatch.setattr(check, "METHODS", {"hide": configure().method_class})
    monkeypatch.setattr(check, "_speed", lambda _, precision: speed(standin.CPU, precision))
    monkeypatch.setattr(check.timm, "create_model", lambda name, **own: create(name, **small | own))
    first, method, _, cost = check.check(precision="fp32")
    assert "on cuda" in first
    assert method.split()[:2] == ["hide", "ok"]
    assert "would take about" in cost
