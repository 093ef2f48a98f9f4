"""Finding a run by what determines its numbers, and finishing it from wherever it stopped."""

import re
import sys
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from filelock import FileLock, Timeout

from hidekit import progress
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.division import load_stream
from hidekit.data.sources import is_users_own
from hidekit.data.stream import Stream
from hidekit.errors import HidekitError
from hidekit.files import digest
from hidekit.methods import new_method
from hidekit.methods.finetune import Joint
from hidekit.methods.scenarios import conclude
from hidekit.runs import store
from hidekit.runs.continuing import Earlier
from hidekit.runs.record import make_record, score

RECIPE = 1  # Raise this when a change to the code changes what a configuration computes.
BANK, LOCKS = ".bank", ".locks"
_FITTING = 0.2  # For the progress bar: a readout's cost, in passes per training image.


class Job:
    """A configuration with its data and weights at hand, and so with a name."""

    def __init__(self, config: Config, out: Path) -> None:
        self.config, self.out = config, out
        self.stream: Stream = load_stream(config)
        self.bank = Bank(config, out / BANK)
        self.earlier = Earlier(config, self.bank) if config.continues else None
        if self.earlier:
            self.stream = self.earlier.before(self.stream)
        train, test = self.stream.train.digest, self.stream.test.digest
        train += self.earlier.digest if self.earlier else ""
        training = digest(
            RECIPE, self.bank.identity, train, config.seed, config.training_settings()
        )
        rest = digest(
            training, test, self.stream.classes + self.stream.domains, config.readout_settings()
        )
        self.training = training[:10]
        self.folder = out / f"{config.method}-{self.training}-{rest[:8]}"

    @property
    def finished(self) -> bool:
        return (self.folder / store.RECORD).is_file()

    def siblings(self) -> list[Path]:
        """The runs, finished or not, that have this one's training."""
        return sorted(file.parent for file in self.out.glob(f"*-{self.training}-*/{store.MODEL}"))

    def lock(self) -> FileLock:
        """Held while writing. It covers the training, so that two readouts never both train."""
        return FileLock(self.out / LOCKS / self.training)

    def finish(self) -> None:
        if self.finished:
            return
        lock = self.lock()
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"Waiting for another process to finish {self.folder.name}.", file=sys.stderr)
            lock.acquire()
        try:
            if not self.finished:
                self._learn_remaining_tasks()
        except RuntimeError as error:  # Only CUDA has a class of its own for this.
            if not re.search("out of memory|can't allocate memory", str(error)):
                raise
            raise _out_of_memory(self.config, self.bank.device.type) from error
        finally:
            lock.release()

    def _learn_remaining_tasks(self) -> None:
        config, stream, folder = self.config, self.stream, self.folder
        method = new_method(config, self.bank, to_learn=True)
        if isinstance(method, Joint):  # The upper bound is the one method that may look ahead.
            method.everything = stream.whole()
        history: list[store.Record] = []
        if (folder / store.MODEL).is_file():
            state, history = store.read_model(folder)
            method.load(state)
        elif self.earlier:
            method.load(store.read_model(self.earlier.folder)[0])
        for partial in (*folder.glob(".*.partial"), *folder.glob(".tmp*")):  # Left by a kill.
            partial.unlink()
        for sibling in self.siblings():
            with suppress(HidekitError):  # Another run's damage is no reason to fail this one.
                method.adopt(store.read_model(sibling, only="learned.")[0])

        own = range(len(stream.task_sizes))[-config.tasks :]
        tasks = [stream.task(index) for index in own[len(history) :]]
        tests = [stream.test.select(stream.test.tasks == task.index).images for task in tasks]
        fitting = _FITTING * len(stream.train) / config.tasks
        with progress.job(sum(map(method.work, tasks, tests)) + fitting * len(tasks)):
            stream.check_readable()
            if is_users_own(config.data):
                stream.warn_of_copies()
            for task in tasks:
                started = perf_counter()
                method.learn(task)
                learned = perf_counter()
                seen = stream.seen(task.index)
                prediction = method.predict(seen.images, seen.tasks)
                answer = conclude(prediction, config.scenario, stream.task_sizes, seen.tasks)
                scores = score(answer, seen)
                seconds = {"learn": learned - started, "evaluate": perf_counter() - learned}
                history.append(scores | {part: round(s, 2) for part, s in seconds.items()})
                store.write_model(folder, method.state(), history)
                progress.advance(f"task {task.index + 1}", fitting)
        record = make_record(folder.name, config, stream, self.bank, history)
        store.write_record(folder / store.RECORD, record)


def _out_of_memory(config: Config, device: str) -> HidekitError:
    cure = "lower image_size"
    if config.trains and config.accumulate < config.batch_size:
        parts = min(2 * config.accumulate, config.batch_size)
        cure = f"set accumulate to {parts} or more, which trains each batch in parts, or {cure}"
    return HidekitError(f"The {device} device ran out of memory; {cure}.")
