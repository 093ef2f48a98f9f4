"""The same contracts on an accelerator, and what can be checked of its path without one."""

from contextlib import suppress

import pytest
import torch
from helpers import LEARNERS, METHODS, tiny_vit
from torch.utils._python_dispatch import TorchDispatchMode

import hidekit
from hidekit import HidekitError, bank
from hidekit.backbone import compiler
from hidekit.backbone.vit import Backbone
from hidekit.config import configure
from hidekit.data.images import augment
from hidekit.hardware import choose_device, generator
from hidekit.methods import ranpac, trainer
from hidekit.methods.apg import method as apg
from hidekit.readout.statistics import Mixtures, summarise
from hidekit.runs import store

needs_gpu = pytest.mark.skipif(choose_device().type == "cpu", reason="needs CUDA or MPS")


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_a_gpu_learns_as_the_cpu_does_and_predicts_per_image(trained, method, precision):
    run = trained.vary(method=method, device="auto", precision=precision, seed=3)
    cpu = hidekit.run(**trained.config.changes() | {"method": method, "seed": 3})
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


class NoWaiting(TorchDispatchMode):
    """Reading a value on the meta device fails by itself. A blocking copy would also wait."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu:
            assert kwargs.get("non_blocking") or kwargs.get("device", args[0].device).type == "cpu"
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    "name", [name for name, own in LEARNERS.items() if configure(**own).trains]
)
def test_an_epoch_stays_on_the_device_and_never_waits_for_it(tiny, monkeypatch, name):
    watch, steps, augment = NoWaiting(), [], trainer.augment

    def begin_step(pixels, *rest):
        if not steps:
            watch.__enter__()
        steps.append(pixels.device.type)
        return augment(pixels, *rest)

    def end_epoch(tensors, stage):
        assert {tensor.device.type for tensor in tensors} == {"meta"}
        raise KeyboardInterrupt

    def stand_in(self, forward, *inputs):  # Features come to the CPU, which meta's cannot.
        return torch.rand(forward(*inputs).shape)

    monkeypatch.setattr(bank, "choose_device", lambda _: torch.device("meta"))
    monkeypatch.setitem(bank._BATCH, "meta", 25)
    monkeypatch.setattr(bank.Bank, "one_batch", stand_in)
    monkeypatch.setattr(trainer, "augment", begin_step)
    monkeypatch.setattr(trainer, "check_finite", end_epoch)
    for kind in trainer._OPTIMISERS:  # Meta has no fused optimisers.
        monkeypatch.setitem(trainer._OPTIMISERS, kind, lambda given, fused: torch.optim.Adam(given))
    for module in (ranpac, apg):
        monkeypatch.setattr(module, "on_device", lambda random, _: random)
    try:
        with suppress(KeyboardInterrupt):
            hidekit.run(**tiny | LEARNERS[name] | {"keep_patches": 0.5, "batch_size": 12})
    finally:
        if steps:
            watch.__exit__(None, None, None)
    assert len(steps) > 1
    assert set(steps) == {"meta"}


def prompts(run):
    return store.read_model(run.folder, only="learned.")[0]


def test_accumulating_gives_the_steps_of_whole_batches(tiny):
    whole, parts = (hidekit.run(**tiny, cr_weight=0, accumulate=count) for count in (1, 3))
    assert whole.folder != parts.folder
    torch.testing.assert_close(prompts(parts), prompts(whole), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("can't allocate memory: 9 GB")],
)
def test_running_out_of_memory_names_the_setting_to_change(tiny, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(trainer.Optimiser, "step", fail)
    with pytest.raises(HidekitError, match="ran out of memory; set accumulate to 4 or more"):
        hidekit.run(**tiny, accumulate=2)


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_run_compiles_one_graph_and_survives_without_a_compiler(
    tiny, trained, monkeypatch, has_compiler
):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        if not has_compiler:
            raise FileNotFoundError("no C++ compiler")
        return graph

    torch.compiler.reset()
    compiled = torch.compile(Backbone._blocks, dynamic=False, backend=backend)
    monkeypatch.setattr(compiler, "_compiled", lambda _: compiled)
    run = hidekit.run(**tiny, compile="on")
    assert len(graphs) == 1 if has_compiler else graphs
    torch.testing.assert_close(prompts(run), prompts(trained), atol=1e-2, rtol=0)


def test_only_a_long_training_on_cuda_is_compiled_unasked():
    cuda, cpu, paper = torch.device("cuda"), torch.device("cpu"), configure("paper")
    assert trainer.worth_compiling(paper, cuda, 5000)
    assert not trainer.worth_compiling(paper, cpu, 5000)
    assert not trainer.worth_compiling(configure("laptop"), cuda, 500)
    assert not trainer.worth_compiling(configure("paper", compile="off"), cuda, 5000)


@needs_gpu
def test_a_compiled_gpu_run_learns_as_an_uncompiled_one(tiny):
    runs = (hidekit.run(**tiny | {"device": "auto"}, compile=c, out=c) for c in ("on", "off"))
    torch.testing.assert_close(*map(prompts, runs), atol=0.05, rtol=0)
