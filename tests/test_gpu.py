"""The same contracts on an accelerator, and its memory and compiler."""

import pytest
import torch
from helpers import METHODS

import hidekit
from hidekit import HidekitError
from hidekit.backbone import compiler
from hidekit.backbone.vit import Backbone
from hidekit.core.hardware import choose_device
from hidekit.methods import trainer
from hidekit.runs import store
from hidekit.runs.config import configure

needs_gpu = pytest.mark.skipif(choose_device().type == "cpu", reason="needs CUDA or MPS")


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_a_gpu_learns_as_the_cpu_does_and_predicts_per_image(trained, method, precision):
    run = trained.vary(method=method, device="auto", precision=precision, seed=3)
    cpu = hidekit.run(**trained.config.changes() | {"method": method, "seed": 3})
    assert run.record["device"] != "cpu"
    assert run.faa == pytest.approx(cpu.faa, abs=10)
    images = [image.decode() for image in run._stream.test.images]
    together, noise = run.logits(images), [*torch.rand(40, 3, 16, 16)]
    for others in (run.logits(images[::-1]).flip(0), run.logits(noise + images[:1])[40:]):
        torch.testing.assert_close(others, together[: len(others)], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(run.logits(images[:1]), together[:1], atol=1e-4, rtol=1e-4)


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
