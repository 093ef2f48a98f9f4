"""Time hidekit beside the released recipe's work in plain fp32 timm, with peak memory."""

import argparse
import runpy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

import baseline
import torch
from measuring import measure, settings_of, timed

import hidekit
from hidekit.backbone import kernels
from hidekit.backbone.bank import Bank
from hidekit.core.hardware import DTYPES, generator
from hidekit.data.division import load_stream
from hidekit.data.pixels import stack
from hidekit.data.stream import Task
from hidekit.methods import trainer
from hidekit.methods.alignment import align
from hidekit.methods.statistics import Mixtures, summarise
from hidekit.methods.trainer import Batch
from hidekit.runs.config import Config, configure
from hidekit.runs.shelf import shape

SMALL = {"data": "digits", "tasks": 2, "classes_per_task": 2, "flip": True}
SMALL |= {"train_per_class": 6, "test_per_class": 1, "batch_size": 12}
READOUT_CLASSES, READOUT_IMAGES = 20, 500
EXAMPLE, LORA_RANK, PAIRS = Path(__file__).parents[1] / "examples" / "mine.py", 8, 7


class StepFound(Exception):
    """Ends a method's `learn` where its training loop would start."""


def first_batch(config: Config, device: torch.device) -> tuple[Task, Batch]:
    task = load_stream(config).task(0)
    rows = torch.arange(config.batch_size) % len(task.images)
    pixels = stack(task.images, config.image_size)[rows].to(device)
    return task, Batch(pixels, task.labels[rows].to(device), rows, None)


def training_step(config: Config, bank: Bank) -> Callable[[], object]:
    """A function that takes one step of the method's own loss and optimiser."""
    task, batch = first_batch(config, bank.device)
    model, steps = config.method_class(config, bank, {}, [len(task.classes)]), []

    def minimise(_, loss, optimiser, **__) -> None:
        steps.append(lambda: optimiser.step([trainer._scaled(loss(batch), 1)]))
        raise StepFound

    model.minimise = minimise
    with suppress(StepFound):
        model.learn(task)
    return steps[0]


def users_lora(settings: dict, bank: Bank) -> str:
    """A step of the manual's `MergedLoRA` beside one of HiDe-Prompt's LoRA, in alternation."""
    shared = settings | {"rank": LORA_RANK, "prompt_blocks": bank.backbone.depth}
    users = configure(**shared, method=runpy.run_path(str(EXAMPLE))["MergedLoRA"])
    built_in = configure(**shared, module="lora", cr_weight=0)
    users_step, built_in_step = training_step(users, bank), training_step(built_in, bank)
    # CPU time does not count what other processes take of the machine.
    seconds = partial(timed, clock=process_time if bank.device.type == "cpu" else perf_counter)
    _warm_up, *ratios = (seconds(users_step) / seconds(built_in_step) for _ in range(PAIRS + 1))
    return (
        f"A step of a user's LoRA method takes {median(ratios):.2f} times the built-in one's "
        f"({min(ratios):.2f} to {max(ratios):.2f} over {PAIRS} pairs)."
    )


def step(config: Config, ours: bool) -> float:
    bank = Bank(config)
    if ours:
        return timed(training_step(config, bank), 3)
    task, (pixels, labels, *_) = first_batch(config, bank.device)
    plain = baseline.Baseline(config, len(task.classes))
    adam = plain.new_adam()
    return timed(lambda: plain.step(pixels, labels, task, adam), 1)


@torch.no_grad()
def features(config: Config, ours: bool) -> float:
    images = load_stream(config).train.images[: config.batch_size]
    if ours:
        bank = Bank(config)
        return timed(lambda: bank.passing(images, lambda pixels, _: bank.backbone(pixels)), 3)
    plain = baseline.Baseline(config, 2)
    return timed(lambda: plain.features(plain.load(images, plain.resize)), 1)


def readout(config: Config, ours: bool) -> float:
    """TAP, from random features to the head."""
    width, device = shape(config, None)[0], Bank(config).device
    groups = torch.randn(READOUT_CLASSES, READOUT_IMAGES, width)

    def hidekits() -> None:
        classes = Mixtures([summarise(rows, "covariance") for rows in groups], device)
        align(classes, torch.arange(len(groups)), config, generator(0), "TAP")

    def plain() -> None:
        head = torch.nn.Linear(width, len(groups)).to(device)
        baseline.align(head, [*map(baseline.gaussian, groups.to(device))], baseline.TAP_SAMPLES)

    return timed(hidekits if ours else plain)


def whole(config: Config, ours: bool) -> float:
    """From reading the data and the weights to the last test, with nothing stored before."""

    def plain() -> None:
        stream = load_stream(config)
        baseline.Baseline(config, len(stream.classes)).run(stream)

    load_stream(config)  # Its first call may import or download, which neither side should pay for.
    with TemporaryDirectory() as out:
        start = hidekit.run
        return timed((lambda: start(**config.changes(), out=out)) if ours else plain)


def peak(bank: Bank) -> float:
    """Operations per second of the fastest large product in the run's precision."""
    on_cpu, rates = bank.device.type == "cpu", []
    for rows, inner, out in [(2048,) * 3, (800, 768, 3072)] if on_cpu else [(8192,) * 3]:
        x, w = (torch.randn(n, inner).to(bank.device, DTYPES[bank.precision]) for n in (rows, out))
        packed = [kernels._Product(w)] if on_cpu and kernels.can_pack(w.dtype) else []
        for product in [partial(torch.nn.functional.linear, weight=w), *packed]:
            seconds = min(timed(partial(product, x)) for _ in range(30))
            rates.append(2 * rows * inner * out / seconds)
    return max(rates)


def operations(config: Config) -> tuple[float, float]:
    """In the products of one image's feature and of its training step."""
    width, depth, patch = shape(config, None)

    def forward(patches: float) -> tuple[float, float]:
        tokens = patches * (config.image_size // patch) ** 2 + 1
        linear = (24 * (depth - 1) + 6) * tokens * width**2  # The last block has one query.
        return linear, 4 * (depth - 1) * tokens**2 * width

    linear, attention = forward(config.keep_patches)
    return sum(forward(1)), 2 * linear + 3 * attention


def needed(config: Config) -> float:
    """Operations of a whole run: its steps, and each image without and with one prompt."""
    stream, (feature, training) = load_stream(config), operations(config)
    train, test = len(stream.train), len(stream.test)
    return train * config.epochs * training + 2 * (train + test) * feature


def main(settings: dict, parts: list[str], alone: bool) -> None:
    config, fast = configure(**settings), configure(**settings, recipe="fast")
    bank, stream, images = Bank(config), load_stream(config), config.batch_size
    top, whole_images = peak(bank), config.replace(keep_patches=1)
    feature, training = operations(whole_images)
    rows = {
        "step": (f"Training step, {images} images", step, whole_images, images * training),
        "features": (f"Features, {images} images", features, config, images * feature),
        "readout": (f"TAP, {READOUT_CLASSES} classes", readout, config, None),
        "run": ("Whole run", whole, config, needed(config)),
        "fast": ("Whole run, fast recipe", whole, fast, needed(fast)),
    }
    print(
        f"{config.backbone} at {config.image_size} px, {bank.precision} on {bank.device}, "
        f"{torch.get_num_threads()} threads, peak {top / 1e9:.0f} GFLOP/s. {config.tasks} tasks, "
        f"{len(stream.train)} + {len(stream.test)} images, {config.epochs} epochs.\n"
    )
    if "lora" in parts:
        print(users_lora(settings, bank), end="\n\n", flush=True)
        parts = [part for part in parts if part != "lora"]
    if not parts:
        return
    print("| | Baseline | hidekit | Ratio | Share of peak |\n|---|--:|--:|--:|--:|")
    baselines = {}
    for name, job, own, work in map(rows.__getitem__, parts):
        if not alone and job not in baselines:
            baselines[job] = measure(job, config, False)
        theirs, ours = baselines.get(job), measure(job, own, True)
        cells = [f"{c.seconds:.2f} s, {c.gigabytes:.1f} GB" if c else "" for c in (theirs, ours)]
        cells.append(f"{theirs.seconds / ours.seconds:.1f}" if theirs else "")
        cells.append(f"{work / ours.seconds / top:.0%}" if work else "")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="step,features,readout,run,fast", help="Or lora.")
    parser.add_argument("--full", action="store_true", help="All of CIFAR-100, with no baseline.")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    given = parser.parse_args()
    chosen = {"scale": "paper"} | ({} if given.full else SMALL) | settings_of(given.settings)
    main(chosen, given.parts.split(","), alone=given.full)
