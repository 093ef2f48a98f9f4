"""The two tables of a paper about a method: accuracy against its rivals, and against cost."""

from collections.abc import Mapping, Sequence

import pandas as pd

from hidekit.core.errors import HidekitError, check_choice, listing
from hidekit.figures.tables import Table
from hidekit.runs.comparing import compare
from hidekit.runs.records import Record, Runs, as_records

_HEADINGS = {
    "faa": "FAA",
    "caa": "CAA",
    "ffm": "FFM",
    "bwt": "BWT",
    "new_task_accuracy": "New task",
    "task_accuracy": "Task identity",
    "average_accuracy": "Avg. over stages",
    "last_accuracy": "Last stage",
}


def results_table(
    groups: Mapping[str, Runs], metrics: Sequence[str] = ("faa", "caa", "ffm")
) -> Table:
    """A row for each named method's seeds, with the first method's gain over each of the others.

    The gain is in the first of the `metrics`, with `hidekit.compare`'s 95% interval.
    """
    values, records = _values(groups, metrics)
    first, *rivals = groups
    gains = {name: compare(groups[first], groups[name], metrics[0]) for name in rivals}
    cells = {
        name: f"{gain['difference']:+.1f} ({gain['low']:+.1f} to {gain['high']:+.1f})"
        for name, gain in gains.items()
    }
    note = "Mean ± standard deviation over seeds."
    if gains:
        reach = "; or ".join(dict.fromkeys(gain["about"] for gain in gains.values()))
        note += f" Gain: of {first} over that row, with a 95% interval that is about {reach}."
    beside = pd.DataFrame({f"Gain in {_HEADINGS[metrics[0]]}": cells})
    return Table(values, beside=beside, runs=records, note=note)


def cost_table(
    groups: Mapping[str, Runs], costs: Mapping[str, pd.Series], metric: str = "faa"
) -> Table:
    """A row for each named method: its seeds' `metric`, and its `probes.resources` in `costs`."""
    values, records = _values(groups, [metric])
    if missing := [name for name in groups if name not in costs]:
        raise HidekitError(f"costs needs probes.resources of a run of {listing(missing)}.")
    measured = pd.DataFrame([costs[name] for name in groups], index=list(groups))
    beside = {
        "Trained parameters": measured["trained_parameters"].map("{:,}".format),
        "Kept (MB)": measured["kept_bytes"] / 1e6,
        "Peak memory (GB)": measured["peak_bytes"] / 1e9,
        "Training passes": measured["training_passes"],
        "Test passes": measured["test_passes"],
        "Training (s)": measured["training_seconds"],
        "Test image (ms)": measured["test_milliseconds"],
    }
    machines = " and ".join(measured["machine"].unique())
    note = f"Passes are of the backbone, for each image. Measured without caches on {machines}."
    return Table(values, beside=pd.DataFrame(beside), runs=records, note=note)


def _values(
    groups: Mapping[str, Runs], metrics: Sequence[str]
) -> tuple[pd.DataFrame, list[Record]]:
    """A row for each run, as `Table` takes them, and the runs' records in the same order."""
    if not isinstance(groups, Mapping) or not groups:
        raise HidekitError('Expected a dict of names and runs, such as {"Mine": [run, other]}.')
    if isinstance(metrics, str) or not metrics:
        raise HidekitError(f'metrics must be a list such as ["faa", "ffm"], not {metrics!r}.')
    for metric in metrics:
        check_choice("metric", metric, _HEADINGS)
    named = [(name, record) for name, runs in groups.items() for record in as_records(runs)]
    rows = [
        {"Method": name} | {_HEADINGS[metric]: record[metric] for metric in metrics}
        for name, record in named
    ]
    return pd.DataFrame(rows), [record for _, record in named]
