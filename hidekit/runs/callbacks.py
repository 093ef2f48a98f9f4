"""A callback for `run` and `sweep` that writes to TensorBoard."""

from pathlib import Path
from typing import Any

from hidekit.core.errors import HidekitError


class TensorBoard:
    """Writes each run's losses and metrics under `folder`, in a folder of the run's name.

    Losses are drawn over each task's epochs, and metrics over the number of tasks learned.
    """

    def __init__(self, folder: str | Path) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise HidekitError("This needs TensorBoard: pip install tensorboard") from error
        self._folder, self._new_writer = Path(folder).expanduser(), SummaryWriter
        self._writers: dict[str, SummaryWriter] = {}

    def __call__(self, event: dict[str, Any]) -> None:
        values = dict(event)
        run, task, epoch = values.pop("run"), values.pop("task"), values.pop("epoch", None)
        if run not in self._writers:
            self._writers[run] = self._new_writer(str(self._folder / run))
        writer = self._writers[run]
        if epoch is None:
            for name, value in values.items():
                writer.add_scalar(f"metrics/{name}", value, task)
            self._writers.pop(run).close()  # This may be the run's last event.
        else:
            for name, value in values.items():
                writer.add_scalar(f"task {task}/{name}", value, epoch)
            writer.flush()
