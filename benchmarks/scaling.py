"""How a run's time, memory and disk grow with its images and tasks.

The backbone is one random block of width 768 with one patch, and the images are noise. That leaves
what a real ViT-B would hide: statistics, readouts, the bank and saving.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from measuring import measure, timed, write_backbone

import hidekit
from hidekit.data import sources
from hidekit.data.images import Image

SETTINGS = {"prompt_blocks": 1, "epochs": 1, "batch_size": 128, "align_steps": 10}
SERIES = {  # Tasks, classes, and training images of each class.
    "Images": [(2, 200, n) for n in (80, 250, 800)],
    "Tasks": [(n, 2 * n, 50) for n in (10, 30, 100)],
}
TEST_IMAGES = 20


def noise(classes: int, each: int, seed: int) -> dict[str, list[Image]]:
    centres = np.random.default_rng(0).integers(0, 128, (classes, 1, 4, 4, 3))
    pixels = centres + np.random.default_rng(seed).integers(0, 128, (classes, each, 4, 4, 3))
    return {
        f"{label:03}": [Image("noise", array) for array in arrays]
        for label, arrays in enumerate(pixels.astype(np.uint8))
    }


def one_run(folder: Path, tasks: int, classes: int, each: int) -> float:
    images = noise(classes, each, 1), noise(classes, TEST_IMAGES, 2)
    sources.SOURCES["noise"] = sources.Source(lambda: images, classes, 0, 0)
    own = write_backbone(folder, embed_dim=768, depth=1, num_heads=12, mlp_ratio=0.25)
    start, own = hidekit.run, own | {"data": "noise", "tasks": tasks}
    return timed(lambda: start("paper", out=folder / "runs", **own, **SETTINGS))


def gigabytes(files) -> float:
    return sum(file.stat().st_size for file in files) / 1e9


def measure_all() -> pd.DataFrame:
    rows = []
    for series, points in SERIES.items():
        for tasks, classes, each in points:
            with TemporaryDirectory() as name:
                runs, cost = Path(name, "runs"), measure(one_run, Path(name), tasks, classes, each)
                rows.append(
                    {"series": series, "Tasks": tasks, "Images": classes * each}
                    | {"Seconds": cost.seconds, "Peak memory": cost.gigabytes}
                    | {"Model": gigabytes(runs.glob("*/model.safetensors"))}
                    | {"Bank": gigabytes(runs.glob(".bank/**/*.safetensors"))}
                )
            print(rows[-1], flush=True)
    return pd.DataFrame(rows).round(3)


def draw(table: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    with hidekit.figures.paper_style():
        figure = Figure((5.5, 3.6), layout="constrained")
        grid = figure.subplots(2, 2, sharex="col")
        for (series, rows), (time, size) in zip(table.groupby("series"), grid.T, strict=True):
            x = rows[series].to_numpy()
            time.loglog(x, rows["Seconds"], "o-", label="Measured")
            time.loglog(x, x / x[0] * rows["Seconds"].iloc[0], "--", c="0.6", label="In proportion")
            for name in ("Peak memory", "Model", "Bank"):
                size.loglog(x, rows[name], "o-", label=name)
            size.set_xticks(x, map("{:,}".format, x))
            size.set_xticks([], minor=True)
            size.set_xlabel(
                f"{series}, {'in 200 classes' if series == 'Images' else 'of 2 classes'}"
            )
        for ax, unit in zip(grid[:, 0], ("Seconds", "GB"), strict=True):
            ax.set_ylabel(unit)
            ax.legend()
        figure.savefig(path, dpi=200)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/scaling"), help="For .csv and .png.")
    out = parser.parse_args().out
    measured = measure_all()
    measured.to_csv(out.with_suffix(".csv"), index=False)
    draw(measured, out.with_suffix(".png"))
