"""Time all that the host does in a `paper` run of Split CIFAR-100, without a device's arithmetic.

One part is a whole run on a ViT of 12 blocks at width 4. It launches every operation that ViT-B
would, on tensors so small that little else is left. The other is what the host does with features
of ViT-B's width: class statistics, the bank and saving.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from measuring import measure, settings_of, timed, write_backbone

import hidekit
from hidekit.backbone import bank, kernels
from hidekit.core import tensors
from hidekit.methods.base import pack
from hidekit.methods.statistics import summarise


def launches(folder: Path, settings: dict) -> float:
    small = write_backbone(folder, embed_dim=4, depth=12, num_heads=1, mlp_ratio=1)
    random, arrays = np.random.default_rng(0), {}
    for split, count in (("train", 50_000), ("test", 10_000)):
        arrays[f"x_{split}"] = random.integers(0, 256, (count, 32, 32, 3), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 100
    np.savez(folder / "noise.npz", **arrays)
    small |= {"data": folder / "noise.npz", "device": "cpu"}
    # As for a GPU: one thread feeds it, in its batches, and no weights are laid out for oneDNN.
    torch.set_num_threads(1)
    bank._BATCH_ON_CPU, kernels.can_pack = bank._BATCH, lambda _: False
    return timed(lambda: hidekit.run("paper", out=folder, precision="fp32", **small | settings))


def features(folder: Path) -> float:
    rows, kept = torch.randn(20, 500, 768), {}

    def tasks() -> None:
        for task in range(10):  # Ten classes, without and with the prompt.
            kept.update(pack(f"{task}", [summarise(own, "covariance") for own in rows]))
            tensors.save(folder / "bank.safetensors", {"features": rows})
            tensors.save(folder / "kept.safetensors", kept)

    return timed(tasks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    given = settings_of(parser.parse_args().settings)
    with TemporaryDirectory() as name:
        for job, *arguments in ((launches, Path(name), given), (features, Path(name))):
            cost = measure(job, *arguments)
            print(f"{job.__name__}: {cost.seconds:.0f} s, {cost.gigabytes:.1f} GB", flush=True)
