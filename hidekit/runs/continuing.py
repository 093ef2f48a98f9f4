"""Adding classes to a finished run's model, without its images."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hidekit.bank import Bank
from hidekit.config import INPUTS, KEYS, READOUT, TRAINING, Config
from hidekit.data.stream import Split, Stream
from hidekit.errors import HidekitError, listing
from hidekit.files import digest
from hidekit.runs import store

_DATA = INPUTS[: INPUTS.index("backbone")]
_LOOP = TRAINING[: TRAINING.index("prompt_length")]
_MACHINE = "device", "precision", "compile", "accumulate"
# The model's shape and meaning stay. Its weights are compared by content.
_MAY_CHANGE = {
    *_DATA,
    *_LOOP,
    *READOUT,
    *_MACHINE,
    "scale",
    "backbone",
    "continues",
    "seed",
    "blend",
}


def settings_after(folder: Path, record: store.Record) -> dict[str, Any]:
    """A run's own settings, for one more task from all of a new folder's images."""
    settings = asdict(Config(**record["config"])) | {key: getattr(Config, key) for key in _DATA}
    return settings | {"tasks": 1, "precision": record["precision"], "continues": folder}


class Earlier:
    """The run that a configuration continues. It is only ever read."""

    def __init__(self, config: Config, bank: Bank) -> None:
        self.folder = Path(str(config.continues))
        if not all((self.folder / name).is_file() for name in (store.RECORD, store.MODEL)):
            raise HidekitError(f"{self.folder} is not a finished run's folder.")
        self._record = record = store.read_record(self.folder / store.RECORD)
        own = Config(**record["config"])
        if own.method == "joint" or "domain" in (own.scenario, config.scenario):
            kind = "Joint training" if own.method == "joint" else "A domain-incremental run"
            raise HidekitError(f"{kind} cannot take new classes.")
        changed = [
            k for k in KEYS if k not in _MAY_CHANGE and getattr(own, k) != getattr(config, k)
        ]
        changed += ["backbone"] * (bank.weights.sha256 != record["sha256"]["weights"])
        if changed:
            raise HidekitError(f"The saved model needs its own {listing(changed)}.")
        with (self.folder / store.MODEL).open("rb") as file:
            model = hashlib.file_digest(file, "sha256").hexdigest()
        self.digest = digest(model, record["classes"])

    def before(self, stream: Stream) -> Stream:
        """`stream` after this run's classes and tasks, which have no images in it."""
        classes, sizes = self._record["classes"], self._record["task_sizes"]
        if known := [name for name in stream.classes if name in classes]:
            raise HidekitError(
                f"The model already has {listing(known, 100)}; it can only learn new classes."
            )
        train, test = (
            Split(split.images, split.labels + len(classes), split.tasks + len(sizes))
            for split in (stream.train, stream.test)
        )
        return Stream(classes + stream.classes, sizes + stream.task_sizes, train, test, [])
