"""Naming a run by what determines its numbers, and finishing it from wherever it stopped."""

import platform
import re
import secrets
import shutil
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from time import perf_counter

import torch

from hidekit.backbone.bank import Bank
from hidekit.core import progress
from hidekit.core.errors import HidekitError, listing
from hidekit.core.files import digest, locked
from hidekit.core.hardware import float32_by_default
from hidekit.core.tensors import State
from hidekit.data import files, sources
from hidekit.data.division import Reader, load_stream
from hidekit.data.stream import Stream
from hidekit.methods import METHODS, fingerprint, method_name
from hidekit.methods.base import Method, learn_task
from hidekit.methods.finetune import Joint
from hidekit.methods.hide.wtp import LEARNED, WithinTask
from hidekit.methods.toolkit import has_images
from hidekit.runs import naming, store
from hidekit.runs.config import Config, configure
from hidekit.runs.continuing import Earlier
from hidekit.runs.records import Record
from hidekit.runs.scoring import METRICS, results, score, with_metrics

BANK, LOCKS = ".bank", ".locks"


class Job:
    """A configuration with its data and weights at hand, and so with a name."""

    def __init__(
        self, config: Config, out: Path, read: Reader = sources.read, resume: Path | None = None
    ) -> None:
        self.config, self.out, self.method = config, out, config.method_class
        self.stream: Stream = load_stream(config, read)
        self.bank = Bank(config, out / BANK)
        self.earlier = Earlier(config, self.bank) if config.continues else None
        if self.earlier:
            self.stream = self.earlier.before(self.stream)
        stream, before = self.stream, self.earlier.digest if self.earlier else ""
        training = naming.of_training(config, self.bank.identity, stream.train.digest + before)
        if fingerprint.changed_part(self.method):  # No other run may take up its prompts.
            training = digest(training, fingerprint.EDITED)
        names = stream.classes + stream.domains
        rest = digest(training, stream.test.digest, names, naming.readout(config))
        self.training, self._read = training[:10], read
        self.folder = self._choose_folder(f"{config.method}-{self.training}-{rest[:8]}", resume)
        self.tasks = range(self.earlier.tasks if self.earlier else 0, len(stream.task_sizes))

    def _choose_folder(self, name: str, resume: Path | None) -> Path:
        """Code that may have changed unseen gets a new folder each time."""
        if resume:
            if not (resume.is_dir() and resume.name.startswith(name)):
                raise HidekitError(f"{resume} is not the folder of a run with these settings.")
            return resume
        if fingerprint.is_reusable(self.method):
            return self.out / name
        return self.out / f"{name}-{secrets.token_hex(4)}"

    @property
    def finished(self) -> bool:
        return (self.folder / store.RECORD).is_file()

    def reusable(self, in_hand: Path | None = None) -> tuple[State, list[Record]]:
        """The most that any run with this one's training has trained, and its stages.

        Of code that may have changed unseen, only the run `in_hand` counts.
        """
        found: list[tuple[State, list[Record]]] = [({}, [])]
        trusted = naming.can_reuse_training(self.method)
        for file in self.out.glob(f"*-{self.training}-*/{store.MODEL}"):
            if issubclass(self.method, WithinTask) and (trusted or file.parent == in_hand):
                with suppress(HidekitError):  # Another run's damage is no reason to fail this one.
                    found.append(store.read_model(file.parent, LEARNED))
        return max(found, key=lambda model: len(model[1]))

    @float32_by_default()
    def finish(self, in_hand: Path | None = None) -> None:
        """The lock covers the training, so that two readouts never both train."""
        with locked(self.out / LOCKS / self.training, self.folder.name):
            try:
                if not self.finished:
                    self._learn_remaining_tasks(in_hand)
            except RuntimeError as error:  # Only CUDA has a class of its own for this.
                if not re.search("out of memory|can't allocate memory", str(error)):
                    raise
                raise self._out_of_memory() from error

    def _learn_remaining_tasks(self, in_hand: Path | None) -> None:
        config, stream, folder = self.config, self.stream, self.folder
        self._check()
        kept, stages = store.read_model(folder) if (folder / store.MODEL).is_file() else ({}, [])
        if self.earlier and not stages:
            kept = store.read_model(self.earlier.folder)[0]
        for partial in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # Left by a kill.
            partial.unlink()
        (reused, reused_stages), left = self.reusable(in_hand), self.tasks[len(stages) :]
        per_train, per_test = self.method.passes_per_image(config)
        cost = per_train * len(stream.train) + per_test * len(stream.test)
        # The test images that only the last stage scores take about two passes each.
        late = min(cost, 2 * (1 - config.interim_share) * len(stream.test))
        each = (cost - late) / len(self.tasks)
        with (
            progress.job(each * len(left) + late) as meter,
            progress.setting(progress.running, folder.name),
        ):
            copies = stream.check_images()
            skipped = self._skipped_files() if sources.is_users_own(config.data) else {}
            for count, index in enumerate(left, 1):
                started, before = perf_counter(), meter.done
                method = self._instance(kept, index, reused)
                task = stream.whole() if isinstance(method, Joint) else stream.task(index)
                kept = learn_task(method, task, folder / store.EPOCHS)
                learned, losses = perf_counter(), method.training_log.rows
                stage = score(self._instance(kept, index), stream.seen(index, config.interim_share))
                if len(stages) < len(reused_stages):
                    losses = reused_stages[len(stages)].get("losses", [])
                seconds = {"learn": learned - started, "evaluate": perf_counter() - learned}
                stage |= {part: round(value, 2) for part, value in seconds.items()}
                stages.append(stage | {"passes": round(meter.done - before), "losses": losses})
                store.write_model(folder, kept, stages)
                shutil.rmtree(folder / store.EPOCHS, ignore_errors=True)
                self._publish(index, stages)
                progress.advance(f"task {index + 1}", max(0, each * count - meter.done))
        record = with_metrics(self._record(stages)) | {"skipped": skipped, "copies": copies}
        stores_images = self.method.stores_images or has_images(kept, config.image_size)
        store.write_record(folder / store.RECORD, record | {"stores_images": stores_images})

    def _publish(self, index: int, stages: list[Record]) -> None:
        """Give a callback the metrics of the tasks so far."""
        if progress.callback.get():
            record = with_metrics(self._record(stages))
            progress.publish({"task": index + 1} | {name: record[name] for name in METRICS})

    def _check(self) -> None:
        from hidekit.backbone.loading import check_heads  # It imports timm, which is slow.

        check_heads(self.bank.weights)
        config = self.config
        if method_name(self.method) != config.method:
            raise HidekitError(f"The code of {config.method} has changed since it was asked for.")
        alone = [task + 1 for task in self.tasks if self.stream.task_sizes[task] == 1]
        if alone and config.scenario != "task" and self.method.needs_two_classes(config):
            able = [n for n, m in METHODS.items() if not m.needs_two_classes(configure(method=n))]
            raise HidekitError(
                f"Task {alone[0]} has one class, and this head of {config.method} learns only by "
                f"telling a task's classes apart; use fewer tasks, or choose from: "
                f"{listing(able, 20)}."
            )

    def _instance(self, kept: State, index: int, reused: State | None = None) -> Method:
        arguments = self.config, self.bank, dict(kept), self.stream.task_sizes[: index + 1]
        if issubclass(self.method, WithinTask):
            return self.method(*arguments, reused)
        return self.method(*arguments)

    def _skipped_files(self) -> dict[str, int]:
        if (path := Path(self.config.data)).suffix == ".npz":
            return {}
        sides = self._read(self.config.data, self.config.scenario == "domain")
        return files.skipped(
            path, sum(len(each) for side in sides if side for each in side.values())
        )

    def _record(self, stages: list[Record]) -> Record:
        stream, bank = self.stream, self.bank
        seconds = {part: [stage[part] for stage in stages] for part in ("learn", "evaluate")}
        losses = enumerate((stage.get("losses", []) for stage in stages), self.tasks.start)
        return {
            "format": store.RECORD_FORMAT,
            "id": self.folder.name,
            **self.config.as_record(),
            **results(stages),
            "classes": list(dict.fromkeys(stream.classes)),
            **({"domains": stream.domains} if stream.domains else {}),
            "task_sizes": stream.task_sizes,
            "n_train": len(stream.train),
            "n_test": len(stream.test),
            "losses": [[task + 1, *row] for task, rows in losses for row in rows],
            "probes": {},
            "seconds": {"total": round(sum(map(sum, seconds.values())), 2), **seconds},
            "passes": sum(stage.get("passes", 0) for stage in stages),
            "device": torch.cuda.get_device_name()
            if bank.device.type == "cuda"
            else bank.device.type,
            "threads": torch.get_num_threads(),
            "precision": bank.precision,
            **({"timm_name": bank.weights.tag} if bank.weights.tag else {}),
            "sha256": {
                "weights": bank.weights.sha256,
                "backbone": bank.weights.identity,
                "train": stream.train.digest,
                "test": stream.test.digest,
                "test_images": digest(sorted(image.key.hex() for image in stream.test.images)),
            },
            "versions": {"python": platform.python_version()}
            | {package: version(package) for package in ("hidekit", "torch", "timm")},
        }

    def _out_of_memory(self) -> HidekitError:
        config, cure = self.config, "lower image_size"
        if self.method.trains and config.accumulate < config.batch_size:
            parts = min(2 * config.accumulate, config.batch_size)
            cure = f"set accumulate to {parts} or more, which trains each batch in parts, or {cure}"
        return HidekitError(f"The {self.bank.device.type} device ran out of memory; {cure}.")
