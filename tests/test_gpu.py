"""The same contracts on an accelerator, and what can be checked of placement without one."""

import pytest
import torch
from helpers import METHODS, tiny_vit

from hidekit.backbone.vit import Backbone
from hidekit.data.images import augment
from hidekit.hardware import choose_device, generator
from hidekit.readout.statistics import Mixtures, summarise

needs_gpu = pytest.mark.skipif(choose_device().type == "cpu", reason="needs CUDA or MPS")


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_a_gpu_learns_as_the_cpu_does_and_predicts_per_image(trained, method, precision):
    run = trained.vary(method=method, device="auto", precision=precision, seed=3)
    cpu = trained.vary(method=method, seed=3, out=trained.folder.parent / "cpu")
    assert run.record["device"] != "cpu"
    assert run.faa == pytest.approx(cpu.faa, abs=10)
    logits = (run.logits(run.config.data, batch_size=size) for size in (1, 64))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_a_training_step_and_sampling_stay_on_their_device():
    meta = torch.device("meta")
    backbone = Backbone(tiny_vit(), ((0.5,) * 3, (0.5,) * 3)).to(meta)
    prefix = torch.zeros(1, 2, 2, 5, 32, device=meta, requires_grad=True)
    pixels = augment(torch.zeros(4, 3, 16, 16, dtype=torch.uint8).to(meta), 0.5, True, generator(0))
    backbone(pixels, prefix, tokens=backbone.draw_tokens(4, 0.5, generator(0))).sum().backward()
    classes = Mixtures([summarise(torch.eye(4), "covariance")], meta)
    assert prefix.grad.device == classes.sample(2, generator(0)).device == meta
