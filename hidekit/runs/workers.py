"""Doing many runs: in this process, in one worker for each local GPU, or on a Slurm cluster."""

import copyreg
import os
import re
import shlex
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from time import sleep
from typing import Any

import submitit
import torch
from submitit.core.utils import FailedJobError, UncompletedJobError

from hidekit.core.errors import HidekitError, check_choice
from hidekit.methods import fingerprint
from hidekit.runs.config import Config
from hidekit.runs.run import Run, start

PLACES = ("here", "gpus", "slurm")
_SLURM = {"job_name": "hidekit", "time": 240, "gpus_per_node": 1, "cpus_per_task": 8, "mem": "32G"}
_ALTERNATIVES = {  # Slurm takes only one of each kind, so any of these replaces our default.
    "mem": {"mem_per_cpu", "mem_per_gpu"},
    "cpus_per_task": {"cpus_per_gpu"},
    "gpus_per_node": {"gpus", "gpus_per_task", "num_gpus"},
}
# These say how to reach the cluster. In a job, Slurm's other variables describe that job.
_CLUSTER_VARIABLES = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT"}
_LOGS = ".jobs"
_YEAR = 525_600  # Minutes. A local worker must be given some limit.

# If a user's method reads `task.classes`, cloudpickle takes torch's module of that name along.
_BY_NAME: Any = import_module, ("torch.classes",)
copyreg.pickle(type(torch.classes), lambda _: _BY_NAME)

Outcome = Path | HidekitError
"""A finished run's folder, or why there is none."""


@dataclass(frozen=True)
class Order:
    """A run, and what to do with it afterwards. `then` must be something that can be pickled."""

    config: Config
    then: Callable[[Run], None] | None = None


@dataclass(frozen=True)
class _Share(submitit.helpers.Checkpointable):
    """One worker's orders. If pre-empted it is queued again, and its runs resume by themselves."""

    orders: Sequence[Order]
    out: Path
    methods: Sequence[type] = ()  # The user's own. Unpickling them defines them in the worker.

    def __call__(self) -> list[Outcome]:
        return [self._attempt(order) for order in self.orders]

    def _attempt(self, order: Order) -> Outcome:
        try:
            result = start(order.config, self.out)
            if order.then:
                order.then(result)
        except UncompletedJobError:  # submitit's own way to end a job.
            raise
        except HidekitError as error:
            return HidekitError(str(error))  # Its traceback would hold on to a GPU's memory.
        except Exception as error:
            traceback.print_exc()  # This one is nothing that a user could mend.
            return HidekitError(f"{type(error).__name__}: {error}")
        return result.folder


def check_place(on: str, slurm: Mapping[str, Any] | None) -> None:
    check_choice("place", on, PLACES)
    if slurm and on != "slurm":
        raise HidekitError(f"Options for Slurm need on=slurm, not on={on}.")


def carry_out(
    orders: Sequence[Order], out: Path, on: str = "here", slurm: Mapping[str, Any] | None = None
) -> list[Outcome]:
    """Each order's outcome. Runs that share a training go to one worker, so that none waits."""
    check_place(on, slurm)
    if on == "here" or not orders:
        return _Share(orders, out)()
    options = slurm_options(slurm or {})
    if on == "gpus" or any(value and re.search("gpu|gres", key) for key, value in options.items()):
        orders = [_on_cuda(order) for order in orders]
    groups: dict[str, list[int]] = {}
    for index, order in enumerate(orders):
        groups.setdefault(order.config.training_key(), []).append(index)
    configs = [order.config for order in orders]
    classes = list({c.method_class for c in configs if fingerprint.is_users(c.method)})
    shares = [_Share([orders[i] for i in group], out, classes) for group in groups.values()]
    logs = out / _LOGS
    jobs = _on_gpus(shares, logs) if on == "gpus" else _on_slurm(shares, logs, options)
    outcomes: dict[int, Outcome] = {}
    for group, job in zip(groups.values(), jobs, strict=True):
        try:
            outcomes |= zip(group, job.result(), strict=True)
        except (UncompletedJobError, FailedJobError):
            died = HidekitError(f"Its worker ended early; see {job.paths.stderr}.")
            outcomes |= dict.fromkeys(group, died)
    return [outcomes[index] for index in range(len(orders))]


def slurm_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options, and the defaults that they leave open. `None` leaves one out."""
    flags = {**given, **(given.get("additional_parameters") or {})}
    named = {key.replace("-", "_") for key, value in flags.items() if value is not None}
    options = dict(_SLURM)
    for default, alternatives in _ALTERNATIVES.items():
        if named & alternatives:
            del options[default]
    if "gpu" in str(flags.get("gres")):
        options.pop("gpus_per_node", None)
    return {key: value for key, value in (options | dict(given)).items() if value is not None}


def _on_cuda(order: Order) -> Order:
    """A worker that cannot use the GPU that it was given must fail, not take days on its CPU."""
    if order.config.device != "auto":
        return order
    return replace(order, config=replace(order.config, device="cuda"))


def local_gpus() -> list[str]:
    """As `CUDA_VISIBLE_DEVICES` names them."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def _on_gpus(shares: list[_Share], logs: Path) -> list[submitit.Job]:
    """A new process for each share, so that a crash costs only that one."""
    if not (gpus := local_gpus()):
        raise HidekitError("This machine has no CUDA GPU; choose from: here, slurm.")
    threads = max(1, torch.get_num_threads() // len(gpus))
    jobs: list[submitit.Job] = []
    running: dict[str, submitit.Job] = {}
    while len(jobs) < len(shares) or running:
        for gpu in [gpu for gpu in gpus if gpu not in running][: len(shares) - len(jobs)]:
            setup = f"export CUDA_VISIBLE_DEVICES={shlex.quote(gpu)} OMP_NUM_THREADS={threads}"
            executor = submitit.LocalExecutor(logs)
            executor.update_parameters(timeout_min=_YEAR, setup=[setup])
            running[gpu] = executor.submit(shares[len(jobs)])
            jobs.append(running[gpu])
        sleep(0.2)
        running = {gpu: job for gpu, job in running.items() if not job.done()}
    return jobs


def _on_slurm(shares: list[_Share], logs: Path, chosen: Mapping[str, Any]) -> list[submitit.Job]:
    if not isinstance(chosen.get("time", 0), int):  # Only then can submitit queue a job again.
        raise HidekitError(f"Slurm's time must be a number of minutes, not {chosen['time']!r}.")
    try:
        executor = submitit.SlurmExecutor(logs)
        executor.update_parameters(**chosen)
        with _outside_any_job():
            return executor.submit_array(shares)
    except (RuntimeError, ValueError) as error:
        raise HidekitError(f"Slurm took no jobs: {' '.join(str(error).split())}") from error


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """A job that is submitted from another would inherit that one's memory and CPU binding."""
    hidden = {}
    if "SLURM_JOB_ID" in os.environ:
        names = {name for name in os.environ if name.startswith("SLURM_")} - _CLUSTER_VARIABLES
        hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
