"""Finding stored runs without training or downloading, and estimating those that are missing."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from time import perf_counter

import torch

from hidekit.backbone.bank import Bank
from hidekit.backbone.weights import SHAPES
from hidekit.core import downloads
from hidekit.core.errors import Absent
from hidekit.core.hardware import DTYPES, choose_device, choose_precision
from hidekit.data import sources
from hidekit.methods.fingerprint import is_reusable
from hidekit.methods.hide.wtp import WithinTask
from hidekit.methods.presets import published_size
from hidekit.runs import store
from hidekit.runs.config import Config
from hidekit.runs.engine import Job
from hidekit.runs.records import Record, config_of

Found = tuple[Path, Record]
_EFFICIENCY = 0.8  # The share of a forward pass that goes on matrix products.
_LOADING = 2  # Seconds that even the smallest run takes.
_MEASURED_FROM = 1000  # Passes. A shorter run's time is mostly something else.


class Shelf:
    """The runs in `out`, and the data, as they are now. Make a new one to see later changes."""

    def __init__(self, out: Path) -> None:
        self.out, self._read = out, cache(sources.read)

    @cached_property
    def stored(self) -> list[Found]:
        """The newest first."""
        return sorted(store.records_in(self.out), key=lambda run: -run[0].stat().st_mtime)

    def job(self, config: Config, absent: type[Absent] = Absent) -> Job | None:
        """None if its data or weights are not on this machine."""
        try:
            with downloads.forbidden():
                return Job(config, self.out, self._read)
        except absent:
            return None

    def find(self, config: Config) -> Found | None:
        """The finished run of `config`, in any precision that it allows."""
        return self._first(config, Config.key, lambda job, folder: job.folder == folder)

    def find_training(self, config: Config) -> Found | None:
        """A finished run of the same method and training, with any readout."""
        return self._first(config, Config.training_key, lambda job, f: job.training in f.name)

    def _first(
        self, config: Config, key: Callable[[Config], str], same: Callable[[Job, Path], bool]
    ) -> Found | None:
        """By content, as `run` finds one. Only where the inputs are absent must settings do."""
        if not is_reusable(config.method_class):
            return None
        here = ("data", "backbone", "train_list", "test_list")
        job = cache(lambda precision: self.job(config.replace(device="cpu", precision=precision)))
        for folder, record in self.stored:
            stored, precision = record["config"], record["precision"]
            if (stored["method"], stored["seed"]) != (config.method, config.seed):
                continue
            moved = config_of(record).replace(**{name: getattr(config, name) for name in here})
            if config.precision in ("auto", precision) and key(moved) == key(config):
                found = job(precision)
                if same(found, folder) if found else key(config_of(record)) == key(config):
                    return folder, record
        return None

    def estimates(self, configs: Iterable[Config]) -> Iterator[tuple[str, float]]:
        """The kind of work and the seconds of each run, if they are made in this order."""
        trainings = set()
        for config in configs:
            shared = issubclass(config.method_class, WithinTask) and (
                config.training_key() in trainings or bool(self.find_training(config))
            )
            work = "training" if config.method_class.trains and not shared else "readout"
            yield work, _LOADING + self.seconds(config, trained=shared)
            trainings.add(config.training_key())

    def seconds(self, config: Config, *, trained: bool = False, again: bool = False) -> float:
        """What is left of a run, or all of it `again`. Another may first have `trained` for it."""
        job = self.job(config)
        train, test = (
            (len(job.stream.train), len(job.stream.test)) if job else published_size(config)
        )
        per_train, per_test = config.method_class.passes_per_image(config)
        passes = per_train * train + per_test * test
        if not again:
            done = len(store.stages_done(job.folder)) / len(job.tasks) if job else 0
            reused = len(job.reusable()[1]) / len(job.tasks) if job else 0
            reused = 1 if trained else max(done, reused)
            # Another router sends some images to other prompts.
            passes = passes * (1 - reused) + test / 2 * (reused - done)
        return passes * self._seconds_per_pass(config, job)

    def _seconds_per_pass(self, config: Config, job: Job | None) -> float:
        """As measured in like runs, or else the backbone's arithmetic at this machine's rate."""
        device = choose_device(config.device)
        precision = choose_precision(config.precision, device)
        wanted = config.backbone, config.image_size, precision, device.type == "cpu"
        for _, record in self.stored:
            backbone, size = record["config"]["backbone"], record["config"]["image_size"]
            alike = (backbone, size, record["precision"], record["device"] == "cpu") == wanted
            if alike and record.get("passes", 0) >= _MEASURED_FROM:
                return record["seconds"]["total"] / record["passes"]
        width, depth, patch = shape(config, job.bank if job else None)
        tokens = (config.image_size // patch) ** 2 + 1
        operations = depth * tokens * width * (24 * width + 4 * tokens)
        return operations / (_EFFICIENCY * _operations_per_second(device, precision))


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"about {max(1, round(seconds))} s"
    return f"about {seconds / 60:.0f} min" if seconds < 5400 else f"about {seconds / 3600:.1f} h"


def shape(config: Config, bank: Bank | None) -> tuple[int, int, int]:
    """The backbone's width, depth and patch size. One that is not at hand is taken for a ViT-B."""
    if config.backbone in SHAPES or not bank:
        return SHAPES.get(config.backbone, SHAPES["sup-21k"])
    return bank.backbone.width, bank.backbone.depth, bank.backbone.vit.patch_embed.patch_size[0]


@cache
def _operations_per_second(device: torch.device, precision: str) -> float:
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=DTYPES[precision])
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.2:  # Idle cores need a moment to reach full speed.
        started = perf_counter()
        (matrix @ matrix)[0, 0].item()  # Reading a value waits for the device.
        times.append(perf_counter() - started)
    return 2 * size**3 / min(times)
