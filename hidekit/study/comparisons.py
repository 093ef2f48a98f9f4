"""What the comparisons of methods measured, by the rule of `findings`."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from hidekit.figures.accuracy import all_records
from hidekit.figures.names import title
from hidekit.probes.pools import old_prompt_attention
from hidekit.runs.store import Record
from hidekit.study.experiment import Found
from hidekit.study.findings import probed, standard_error, verdict
from hidekit.study.tables import published

Rows = dict[str, Sequence[Record]]
_BASELINES = ("l2p", "dualprompt", "sprompt++", "coda")


def _mean(records: Sequence[Record], metric: str = "faa") -> float:
    return fmean(record[metric] for record in records)


def _best(rows: Rows) -> str:
    return max(rows, key=lambda name: _mean(rows[name]))


def _places(found: Found) -> dict[tuple[str, str], Rows]:
    """For each data set and backbone that has runs, the rows that have them."""
    places: dict[tuple[str, str], Rows] = {}
    for cell, records in found.items():
        if records:
            data, backbone, _ = cell.titled()
            places.setdefault((data, backbone), {})[cell.row] = records
    return places


def _lines(lines: Iterator[str] | list[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _beats(rows: Rows, one: str, other: str) -> str:
    seeds = min(len(rows[one]), len(rows[other]))
    return verdict(rows[one][:seeds], rows[other][:seeds])


def ranking(found: Found) -> str:
    lines = []
    for (data, backbone), rows in _places(found).items():
        order = sorted(rows, key=lambda name: -_mean(rows[name]))
        values = ", ".join(f"{title(name)} {_mean(rows[name]):.1f}" for name in order)
        lines.append(f"FAA on {data} with {backbone}: {values}.")
    return _lines(lines)


def lead(found: Found) -> str:
    lines = []
    for (data, backbone), rows in _places(found).items():
        if "hide" in rows and (others := {k: v for k, v in rows.items() if k != "hide"}):
            best = _best(others)
            lines.append(
                f"On {data} with {backbone}, HiDe-Prompt beats the best prompt baseline, "
                f"{title(best)}: {_beats(rows, 'hide', best)}."
            )
    return _lines(lines)


def fig2(found: Found) -> str:
    lines, places = [], _places(found)
    for (data, backbone), rows in places.items():
        supervised = places.get((data, "Sup-21K"), {})
        if backbone != "Sup-21K" and (
            both := [m for m in _BASELINES if m in rows and m in supervised]
        ):
            gaps = (f"{title(m)} {_mean(rows[m]) - _mean(supervised[m]):+.1f}" for m in both)
            lines.append(f"FAA on {data}, {backbone} less Sup-21K: {', '.join(gaps)}.")
    for (_, backbone), rows in places.items():
        if "sprompt" in rows and "sprompt++" in rows:
            cka = fmean(v for r in rows["sprompt++"] for v in r["probes"]["cka_by_task"]["cka"])
            lines += [
                f"With {backbone}, S-Prompt++'s prompts leave a CKA of {cka:.2f}, and its keys "
                f"find the task of {_mean(rows['sprompt++'], 'task_accuracy'):.1f}% of images.",
                f"With {backbone}, one head beats a head for each task: "
                f"{_beats(rows, 'sprompt++', 'sprompt')}.",
            ]
    return _lines(lines)


def table5(found: Found) -> str:
    """Only the paper's own protocol can reproduce its level."""
    theirs = published().query("table == '5' and variant == 'reported' and metric == 'faa'")
    reported = theirs.set_index(["benchmark", "method"])["value"]
    lines = [
        f"{title(cell.row)} on {title(cell.data)} is "
        f"{_mean(records) - reported[cell.data, cell.row]:+.1f} points from its reported FAA."
        for cell, records in found.items()
        if records
        and records[0]["config"]["scale"] == "paper"
        and (cell.data, cell.row) in reported
    ]
    return _lines(lines or ["Only runs at `paper` scale can be compared with Table 5's levels."])


def table6(found: Found) -> str:
    lines = []
    for (data, backbone), rows in _places(found).items():
        if len(rows) == 3:
            high, _, cosine = rows
            lines.append(
                f"On {data} with {backbone}, CODA-Prompt does better at {cosine} than at {high}: "
                f"{_beats(rows, cosine, high)}."
            )
    return _lines(lines or ["CODA-Prompt's three rates have not all been run."])


def tuning(found: Found) -> str:
    tried: dict[str, list[float]] = {}
    for (method, _), records in found.items():
        tried.setdefault(method, []).extend(record["faa"] for record in records)
    spans = ", ".join(f"{title(m)} {max(v) - min(v):.1f}" for m, v in tried.items() if v)
    return (
        f"- Points of validation FAA between each method's best and worst rate: {spans}. "
        f"One accuracy here has a standard error of {standard_error(all_records(found)):.1f}."
    )


def selection(found: Found) -> str:
    lines = []
    for name, records in found.items():
        frame = probed({name: records}, "prompt_selection")
        shares = frame.pivot_table(index="task", columns="prompt", values="share")
        overall, each = shares.mean(), round(shares.sum(axis=1).mean())
        lines.append(
            f"{title(name)} uses {int((overall >= 0.01).sum())} of its {len(overall)} prompts for "
            f"at least 1% of images. An image selects {each}, and the {each} most used "
            f"{'take' if each > 1 else 'takes'} {overall.nlargest(each).sum() / each:.0%} of all "
            f"selections: 100% is a collapsed pool, and {each / len(overall):.0%} an even one."
        )
    return _lines(lines)


def old_prompts(found: Found) -> str:
    lines = []
    for name, records in found.items():
        frame = old_prompt_attention(probed({name: records}, "component_attention"))
        later = frame.query("task > 1").groupby("task")[["share", "even"]].mean()
        shares = ", ".join(
            f"{r.share:.2f} in task {r.Index} (even: {r.even:.2f})" for r in later.itertuples()
        )
        above = int((later["share"] > later["even"]).sum())
        lines.append(
            f"{name}: the share of attention on earlier components is {shares or 'undefined'}. "
            f"It is above an even share in {above} of {len(later)} tasks."
        )
    return _lines(lines)


def batch_dependence(found: Found) -> str:
    tables = [probed({name: records}, "batch_dependence") for name, records in found.items()]
    return (
        f"- In hidekit's {', '.join(map(title, found))}, batching changes at most "
        f"{max(table['changed'].max() for table in tables):.1f}% of the labels of "
        f"{tables[0]['images'][0]} test images."
    )


def leakage(found: Found) -> str:
    frame = probed(found, "leakage")
    faa = frame.set_index(["mix_up", "voting", "order"])["faa"]
    alone, size = faa[False, False, "alone"], frame["batch_size"].max()
    faults = {"Voting": (False, True), "The mix-up": (True, False), "Both": (True, True)}
    lines = [
        f"Audit: per image, FAA is {alone:.1f}, with a standard error of "
        f"{standard_error(all_records(found)):.1f}.",
        *(
            f"{name}: {faa[*fault, 'task-sorted'] - alone:+.1f} points in task-sorted batches of "
            f"{size}, and {faa[*fault, 'shuffled'] - alone:+.1f} in shuffled ones."
            for name, fault in faults.items()
        ),
        f"Trained with the mix-up but given one image at a time, FAA is "
        f"{faa[True, False, 'alone']:.1f}: "
        f"{faa[True, False, 'alone'] - faa[True, False, 'task-sorted']:+.1f} points from its "
        "task-sorted batches.",
    ]
    return _lines(lines)
