"""Whether this machine's device computes what its CPU does, and how fast it is."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import timm
import torch
from safetensors.torch import save_file

from hidekit.backbone.vit import Backbone
from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import DTYPES, choose_device, choose_precision
from hidekit.methods import METHODS
from hidekit.methods.trainer import STEP_PASSES
from hidekit.runs.config import configure
from hidekit.runs.run import Run, start
from hidekit.runs.shelf import in_words

_TINY: Any = {"patch_size": 4, "embed_dim": 32, "depth": 7, "num_heads": 2}
_JOB: Any = {"tasks": 2, "classes_per_task": 2, "train_per_class": 20, "image_size": 8}
_JOB |= {"epochs": 2, "projection": 100, "align_steps": 20}
_TOLERANCE = {"fp32": 0.01, "fp16": 0.03, "bf16": 0.1}  # Of the features' length.


def check(device: str = "auto", precision: str = "auto") -> Iterator[str]:
    """The report, line by line. It needs no download, and raises at its end if a method failed."""
    asked = configure("demo", device=device, precision=precision)
    where = choose_device(asked.device)
    precision, failed = choose_precision(asked.precision, where), []
    yield f"Each method on {where.type} in {precision}, beside the same model on the CPU in fp32:"
    with TemporaryDirectory() as name, progress.listening(lambda *_: None):
        folder = _write_backbone(Path(name))
        for method in METHODS:
            settings = _JOB | {"method": method, "device": device, "precision": precision}
            try:
                run = start(configure("demo", backbone=folder, **settings), folder)
                good, outcome = _beside_cpu(run, folder)
            except Exception as error:  # To report, whatever it is.
                good, outcome = False, f"{type(error).__name__}: {error}"
            if not good:
                failed.append(method)
            yield f"  {method:<14}{'ok' if good else 'FAILED':<8}{outcome}"
    yield from _speed(where, precision)
    if failed:
        raise HidekitError(f"These failed on {where.type}: {', '.join(failed)}.")


def _write_backbone(folder: Path) -> Path:
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        vit = timm.create_model("vit_tiny_patch16_224", img_size=8, num_classes=0, **_TINY)
        state = {k: v + 0.1 * torch.randn_like(v) for k, v in vit.state_dict().items()}
    save_file(state, folder / "model.safetensors")
    described = {"architecture": "vit_tiny_patch16_224", "model_args": _TINY}
    (folder / "config.json").write_text(json.dumps(described))
    return folder


def _beside_cpu(run: Run, folder: Path) -> tuple[bool, str]:
    images = [image.decode() for image in run._stream.test.images]
    config = run.record["config"] | {"device": "cpu"}
    on_cpu = Run(run.folder, run.record | {"config": config, "precision": "fp32"})
    here, there = run.features(images), on_cpu.features(images)
    # The median, since an image that is routed by a hair may get another prompt.
    gap = float(((here - there).norm(dim=1) / there.norm(dim=1)).median())
    alone = float((run.features(images[:1]) - here[0]).abs().max())
    trained = start(run.config.replace(device="cpu", precision="fp32"), folder)
    good = gap < _TOLERANCE[run.record["precision"]] and alone < 1e-3
    outcome = (
        f"FAA {run.faa:.0f} (trained on the CPU: {trained.faa:.0f}), features differ by {gap:.1%}"
    )
    if alone >= 1e-3:
        outcome += ", and by their batch"
    return good and run.faa > trained.faa - 20, outcome


def _speed(device: torch.device, precision: str) -> Iterator[str]:
    """Of ViT-B/16 at 224 px, with random weights."""
    paper = configure("paper")
    batch = {"cpu": 4, "mps": 16}.get(device.type, 32)
    vit: Any = timm.create_model("vit_base_patch16_224", num_classes=0, weight_init="skip")
    backbone = Backbone(vit, ((0.5,) * 3,) * 2, DTYPES[precision]).to(device)
    weights = sum(tensor.nbytes for tensor in backbone.parameters())
    skip = {tensor.data_ptr() for tensor in backbone.parameters()}
    backbone.pack()
    pixels = torch.rand(batch, 3, 224, 224, device=device)
    prefix = torch.zeros(1, 5, 2, 5, 768, device=device, requires_grad=True)
    saved, seconds = {}, list[float]()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    while len(seconds) < 2 or sum(seconds[1:]) < 2:
        started = perf_counter()
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = backbone(pixels, prefix).square().mean()
        torch.autograd.grad(loss, prefix)[0].sum().item()  # Reading a value waits for the device.
        seconds.append(perf_counter() - started)
    each, held = min(seconds) / batch, sum(v for k, v in saved.items() if k not in skip) / batch
    per_train, per_test = paper.method_class.passes_per_image(paper)
    passes = 50_000 * per_train + 10_000 * per_test
    yield f"ViT-B/16 trains a prompt on {1 / each:.1f} images a second, in batches of {batch}."
    yield (
        f"A paper run of {paper.method_class.title} on CIFAR-100 would take "
        f"{in_words(passes * each / STEP_PASSES)}, and about "
        f"{(weights + held * paper.batch_size) / 1e9:.0f} GB on the device; "
        "accumulate=2 halves the memory."
    )
