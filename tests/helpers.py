"""Small inputs that the tests write for themselves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from hidekit.methods import METHODS as CLASSES

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")

METHODS = tuple(CLASSES)
MODULES = ("input", "lora", "adapter", "film")
LEARNERS = {name: {"method": name} for name in METHODS}
LEARNERS |= {f"hide-{name}": {"module": name} for name in MODULES}
LEARNERS["apg-scratch"] = {"method": "apg", "backbone": "scratch-small", "image_size": 14}
LEARNERS["apg-scratch"] |= {"first_epochs": 5, "batch_size": 12}
AWKWARD = ("a_b & 50% $x$", "=1+1", "_under", "<b>bold", "café", "plain")
TINY = {"patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2, "init_values": 0.7}


def tiny_vit(seed=0, architecture="vit_tiny_patch16_224", **changes):
    """Weights large enough that attention, and so a prefix, matters."""
    torch.manual_seed(seed)
    vit = timm.create_model(architecture, **{"img_size": 16, "num_classes": 0} | TINY | changes)
    for tensor in vit.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    return vit.eval()


def write_backbone(folder, seed=0, architecture="vit_tiny_patch16_224", **changes):
    """A checkpoint in the layout that timm publishes."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tiny_vit(seed, architecture, **changes).state_dict(), folder / "model.safetensors")
    described = {"architecture": architecture, "model_args": TINY | changes}
    (folder / "config.json").write_text(json.dumps(described))
    return folder


def write_class(folder, pattern, count, seed=0):
    """Noisy copies of one coarse pattern, which is noisy enough for some mistakes."""
    folder.mkdir(parents=True, exist_ok=True)
    base = np.random.default_rng(pattern).uniform(70, 185, (2, 2, 3)).repeat(8, 0).repeat(8, 1)
    random = np.random.default_rng([pattern, seed])
    for index in range(count):
        noise = random.normal(0, 22, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
        Image.fromarray((base + noise).clip(0, 255).astype(np.uint8)).save(
            folder / f"{index:02}.png"
        )


def write_data(folder, names=AWKWARD, train=12, test=12):
    for pattern, name in enumerate(names):
        write_class(folder / "train" / name, pattern, train, seed=0)
        write_class(folder / "test" / name, pattern, test, seed=1)
    return folder


def flags(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def python(*arguments, **options):
    """This interpreter in a new process."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | options.pop("env", {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)
