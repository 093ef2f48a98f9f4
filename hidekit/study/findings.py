"""What was measured and whether the paper's claim held, computed so that it fits any scale.

A difference counts when its mean exceeds twice the standard error of an accuracy on the test
images, and every seed agrees on its sign.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import pandas as pd

from hidekit.figures.accuracy import Groups, all_records
from hidekit.probes.hierarchy import CAUSES
from hidekit.runs.store import Record
from hidekit.study.grid import Cell


def probed(groups: Groups, probe: str) -> pd.DataFrame:
    """A probe's stored table, from the first record."""
    return pd.DataFrame(all_records(groups)[0]["probes"][probe])


def decompositions(groups: Groups) -> pd.DataFrame:
    rows = [probed({name: records}, "decomposition") for name, records in groups.items()]
    return pd.concat(rows).astype(float).set_axis(list(groups))


def verdict(better: Sequence[Record], worse: Sequence[Record], metric: str = "faa") -> str:
    """Whether `better` does beat `worse`, seed for seed."""
    gains = [a[metric] - b[metric] for a, b in zip(better, worse, strict=True)]
    gain, error = fmean(gains), standard_error(better, metric)
    if gain > 2 * error and min(gains) > 0:
        word = "**held**"
    elif gain < -2 * error and max(gains) < 0:
        word = "**did not hold**"
    else:
        word = "**too close to tell**"
    return f"{gain:+.1f} points, with a standard error of {error:.1f}: {word}"


def standard_error(records: Sequence[Record], metric: str = "faa") -> float:
    right = fmean(record[metric] for record in records)
    return (right * (100 - right) / records[0]["n_test"]) ** 0.5


def _claims(groups: Groups, *claims: tuple[str, ...]) -> str:
    """Each claim is its wording, the variant said to be better, the other, and maybe a metric."""
    return "\n".join(
        f"- {wording}: {verdict(groups[better], groups[worse], *metric)}."
        for wording, better, worse, *metric in claims
    )


def in_each_place(finding: Callable[[Groups], str], found: Mapping[Cell, Sequence[Record]]) -> str:
    """`finding`, for each data set and backbone."""
    places: dict[str, dict[str, Sequence[Record]]] = {}
    for cell, records in found.items():
        places.setdefault(", ".join(cell.titled()[:2]), {})[cell.row] = records
    return "\n".join(
        f"- {place}: {line.removeprefix('- ')}"
        for place, groups in places.items()
        for line in finding(groups).splitlines()
    )


def accuracy(groups: Groups) -> str:
    (record,) = all_records(groups)
    return (
        f"- After {len(record['accuracy'])} tasks, {record['faa']:.1f}% of images are labelled "
        f"rightly, and {record['task_accuracy']:.1f}% are routed to their own task. Earlier tasks "
        f"end {record['ffm']:.1f} points below their best."
    )


def readouts(groups: Groups) -> str:
    return _claims(
        groups,
        ("With the same prompts, TII alone raises FAA", "WTP+TII+CR", "WTP+CR"),
        ("TAP alone raises it", "WTP+TAP+CR", "WTP+CR"),
        ("TII raises it once TAP is there", "HiDe-Prompt", "WTP+TAP+CR"),
    )


def baselines(groups: Groups) -> str:
    best = max((name for name in groups if name != "hide"), key=lambda n: groups[n][0]["faa"])
    values = ", ".join(f"`{name}` {records[0]['faa']:.1f}" for name, records in groups.items())
    claim = f"HiDe-Prompt beats the best frozen baseline, `{best}`", "hide", best
    return f"- FAA: {values}.\n{_claims(groups, claim)}"


def table3(groups: Groups) -> str:
    return _claims(
        groups,
        ("The prompt ensemble raises FAA", "WTP", "Naive"),
        ("TII alone raises it", "WTP+TII", "WTP"),
        ("TAP alone raises it", "WTP+TAP", "WTP"),
        ("TII raises it once TAP is there", "WTP+TII+TAP", "WTP+TAP"),
        ("CR raises it further", "WTP+TII+TAP+CR", "WTP+TII+TAP"),
    )


def table4(groups: Groups) -> str:
    return _claims(
        groups,
        ("WTP alone does better without CR than at λ=0.1", "WTP λ=0", "WTP λ=0.1"),
        ("The full method does better at λ=0.1", "WTP+TII+TAP λ=0.1", "WTP+TII+TAP λ=0"),
    )


def table7(groups: Groups) -> str:
    full, lines = groups["covariance"], []
    for kind in ("variance", "centroids"):
        change, error = groups[kind][0]["faa"] - full[0]["faa"], standard_error(full)
        unclear = "too close to tell" if change >= -2 * error else "did not hold"
        word = "held" if change >= -error else unclear
        lines.append(
            f"- Keeping {kind} in place of the covariance costs little: {change:+.1f} points, "
            f"with a standard error of {error:.1f}: **{word}**."
        )
    return "\n".join(lines)


def routers(groups: Groups) -> str:
    return _claims(groups, ("TII identifies more tasks than keys", "TII", "Keys", "task_accuracy"))


def fig4(groups: Groups) -> str:
    claim = "The ensemble learns new tasks better", "WTP", "Naive", "new_task_accuracy"
    return f"{_claims(groups, claim)}\n{routers(groups)}"


def separation(groups: Groups) -> str:
    tasks = probed(groups, "separation").astype(float).dropna()
    if tasks.empty:
        return "- Separation needs a task of at least two classes."
    rises = int((tasks["own"] > tasks["uninstructed"]).sum())
    word = {len(tasks): "held", 0: "did not hold"}.get(rises, "held for some tasks")
    return (
        f"- Prompts make a task's classes more distinct: separation rises in {rises} of "
        f"{len(tasks)} tasks, and on average goes from {tasks['uninstructed'].mean():.2f} to "
        f"{tasks['own'].mean():.2f}: **{word}**."
    )


def cka(groups: Groups) -> str:
    tasks, blocks = probed(groups, "cka_by_task")["cka"], probed(groups, "cka_by_block")
    mean = blocks.groupby("block")["cka"].mean()
    return (
        f"- Linear CKA between uninstructed and instructed features is {tasks.mean():.2f} on "
        f"average ({tasks.min():.2f} to {tasks.max():.2f} by task). The class token is changed "
        f"most in block {mean.idxmin()}, where CKA is {mean.min():.2f}."
    )


def attention(groups: Groups) -> str:
    frame = probed(groups, "prompt_attention")
    mass = frame.groupby("block")["mass"].mean()
    return (
        f"- The prefix draws {mass.mean():.0%} of the attention in prompted blocks, against "
        f"{frame['uniform'].iloc[0]:.0%} if attention were even. Block {mass.idxmax()} gives it "
        f"most, {mass.max():.0%}."
    )


def decomposition(groups: Groups) -> str:
    table = decompositions(groups)
    first, last = table.iloc[0], table.iloc[-1]
    errors = 100 - table["correct"]
    agree = table["bound"].corr(errors, method="spearman")
    word = "held" if agree > 0.5 else "did not hold"
    cause = last[list(CAUSES)].idxmax()
    return (
        f"- From {first.name} to {last.name}, the bound goes from {first['bound']:.2f} to "
        f"{last['bound']:.2f} nats, and errors from {errors.iloc[0]:.1f}% to "
        f"{errors.iloc[-1]:.1f}%."
        f"\n- A lower bound goes with fewer errors: over these {len(table)} variants their rank "
        f"correlation is {agree:.2f} (above 0.5 counts): **{word}**."
        f"\n- The full method's main cause of error is *{cause}*, at {last[cause]:.1f}% of images."
        f"\n- {last['correct despite the wrong task']:.1f}% are right despite a wrong task."
    )
