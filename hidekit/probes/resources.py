"""What a method costs in parameters, memory, passes and time."""

import os
import shlex
import sys
from tempfile import TemporaryDirectory

import pandas as pd
import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.methods import fingerprint, method_name
from hidekit.probes.access import view
from hidekit.runs.measuring import measure
from hidekit.runs.run import Run

_YEAR = 525_600  # Minutes. submitit must be given some limit.


def resources(run: Run) -> pd.Series:
    """Train the run's method again, in a new process and with no cache, and measure that.

    It takes about as long as the run first did, and stores nothing. The result has:

    - `trained_parameters`: the most that torch's optimisers update in one task.
    - `kept_bytes`: all that the method keeps after the last task.
    - `peak_bytes`: the most memory in use, on a CUDA GPU or else by the whole process.
    - `training_passes`, `test_passes`: forward passes of the backbone for each image. Training
      counts all epochs, and a pass through half of the blocks counts as half.
    - `training_seconds`: for all tasks, without the scoring in between.
    - `test_milliseconds`: for each test image, with the finished model.
    - `machine`: the device and the precision.
    """
    model, _ = view(run)
    method = type(model)
    if changed := fingerprint.changed_part(method):
        raise HidekitError(
            f"{changed} is not as it was released, and a new process may not see the change; "
            "make it in a subclass."
        )
    if method_name(method) != run.config.method:
        raise HidekitError(f"{method.__name__} has changed since this run; run it again first.")
    progress.say("Training the run again without caches, to measure its cost.")
    with TemporaryDirectory() as logs:
        executor = submitit.LocalExecutor(logs)
        paths = shlex.quote(os.pathsep.join(sys.path))
        executor.update_parameters(timeout_min=_YEAR, setup=[f"export PYTHONPATH={paths}"])
        job = executor.submit(measure, method, model.bank.config, run.record.get("timm_name"))
        try:
            return pd.Series(job.result(), dtype=object)
        except (FailedJobError, UncompletedJobError) as error:
            last_line = (job.stderr() or "").strip().rpartition("\n")[2]
            raise HidekitError(f"The measuring process ended early: {last_line}") from error
        finally:
            job.cancel(check=False)
