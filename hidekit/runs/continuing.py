"""Taking up a finished run's model: checking its backbone, and adding classes to it."""

import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hidekit.backbone.bank import Bank
from hidekit.core.errors import HidekitError, listing
from hidekit.core.files import digest
from hidekit.core.settings import Data, Input, declared
from hidekit.data.stream import Split, Stream
from hidekit.methods import METHODS
from hidekit.methods.finetune import Joint
from hidekit.methods.trainer import Loop
from hidekit.runs import naming, store
from hidekit.runs.config import Config
from hidekit.runs.records import Record, config_of


def has_backbone(record: Record, bank: Bank) -> bool:
    """Whether `bank` has the run's weights, with the same architecture and input."""
    hashes, config = record["sha256"], config_of(record)
    if "backbone" in hashes:
        return hashes["backbone"] == bank.weights.identity
    if config.method in METHODS and not config.continues:  # The first release's names cover it.
        identity = bank.identity_at(record["precision"])
        return f"-{naming.of_training(config, identity, hashes['train'])[:10]}-" in record["id"]
    return hashes["weights"] == bank.weights.sha256


def settings_after(folder: Path, config: Config, precision: str) -> dict[str, Any]:
    """A run's own settings, for one more task from all of a new folder's images."""
    changes = {"tasks": 1, "precision": precision, "continues": folder}
    settings = config.as_dict() | asdict(Data()) | changes
    if "lr" not in config.changes():  # The default follows the number of new images.
        settings.pop("lr", None)
    return settings


class Earlier:
    """The run that a configuration continues. It is only ever read."""

    def __init__(self, config: Config, bank: Bank) -> None:
        self.folder = Path(str(config.continues))
        if not all((self.folder / name).is_file() for name in (store.RECORD, store.MODEL)):
            raise HidekitError(f"{self.folder} is not a finished run's folder.")
        self._record = record = store.read_record(self.folder / store.RECORD)
        self.tasks = len(record["task_sizes"])
        earlier, method = config_of(record), config.method_class
        if issubclass(method, Joint) or "domain" in (earlier.scenario, config.scenario):
            kind = "A domain-incremental run" if earlier.scenario == "domain" else method.title
            raise HidekitError(f"{kind} cannot take new classes.")
        # The model's shape and meaning stay. Its backbone is compared by content.
        fixed = {key for key, setting in method.declared_settings().items() if not setting.readout}
        fixed |= {*declared(Input), *method.shapes_model, "method", "scenario"}
        fixed -= {*declared(Loop), "trained_tasks", "backbone"}
        changed = sorted(k for k in fixed if getattr(earlier, k, None) != getattr(config, k))
        if not has_backbone(record, bank):
            changed.append("backbone")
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
