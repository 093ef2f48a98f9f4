"""The experiments of APG's supplement: which runs each needs, and how it is drawn."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import pandas as pd

from hidekit.config import APG_LOSSES, configure
from hidekit.figures.accuracy import all_records
from hidekit.figures.canvas import Plot
from hidekit.figures.names import LOSSES, title
from hidekit.figures.representations import embedding_plot
from hidekit.figures.sweeps import sweep_plot
from hidekit.figures.tables import Table
from hidekit.runs.estimate import shape
from hidekit.study.experiment import Experiment, Found
from hidekit.study.findings import probed, standard_error, verdict
from hidekit.study.grid import Changes, Grid, Variant
from hidekit.study.tables import published

Variants = dict[tuple[str, str], Variant]
_STAGES = {"average_accuracy": "Avg. over stages", "last_accuracy": "Last stage"}
_B50_T10 = {"first_task": 50, "tasks": 11}
_A5 = {
    "c-1": ("cls",),
    "c-2": ("cls", "conc"),
    "c-3": ("cls", "conc", "cona"),
    "c-4": ("cls", "conc", "cona", "attn"),
    "c-5": ("cls", "conc", "cona", "tri"),
    "c-6": ("cls", "conc", "attn", "tri"),
    "Full": APG_LOSSES,
}
_WITHOUT = "APG without generator"
_RIVALS = {title(name): {"method": name} for name in ("l2p", "dualprompt")}
_BOUNDS = {title(name): {"method": name} for name in ("finetune", "joint")}


def swept(grid: Grid) -> Changes:
    """The run that the sweeps vary. The supplement's is from scratch; a CPU's is pretrained."""
    own = grid.unless_fixed({"backbone": "scratch", **_B50_T10}) if grid.paper else grid.short
    return {"method": "apg", **own}


def _a5(grid: Grid) -> Variants:
    variants = {}
    for name, on in _A5.items():
        off = {f"{loss}_weight": 0 for loss in APG_LOSSES if loss not in on}
        off |= {"generated_prompts": 0} if len(on) < 3 else {}
        label = " + ".join(map(LOSSES.__getitem__, on)) + ", no generator" * (len(on) < 3)
        variants[name, label] = Variant({**swept(grid), **off}, seeds=3 if grid.paper else 1)
    return variants


def _a2(grid: Grid) -> dict[tuple[str, int], Variant]:
    depth = shape(grid.base)[1]
    blocks = (7, 8, 9, 10) if grid.paper else (4, 6, 8, 10)
    values = {
        "generator_block": sorted({max(1, block * depth // 12) for block in blocks}),
        "generated_prompts": (0, 1, 2, 4),
    }
    return {(k, v): Variant({**swept(grid), k: v}) for k, own in values.items() for v in own}


def _a3(grid: Grid) -> dict[str, Variant]:
    theirs = {"data": "imagenet100", "backbone": "scratch", **_B50_T10} if grid.paper else {}
    return {"apg": Variant({"method": "apg", **grid.unless_fixed(theirs)}, ("generated_prompts",))}


def _compared(grid: Grid, streams: dict[str, Changes], rows: dict, needed: bool = True) -> Variants:
    """Every row on every stream. The user's own data replaces them all."""
    if "data" in grid.fixed:
        streams, needed = {"Your data": grid.unless_fixed(next(iter(streams.values())))}, True
    return {
        (stream, row): Variant({**own, **changes}, seeds=3 if grid.paper else 1, needed=needed)
        for stream, own in streams.items()
        for row, changes in rows.items()
    }


def _imagenet_r(grid: Grid) -> Variants:
    streams: dict[str, Changes] = {
        f"ImageNet-R B0-T{n}": {"data": "imagenet-r", "tasks": n} for n in (5, 10, 20)
    }
    return _compared(grid, streams, _BOUNDS | _RIVALS | {"APG": {"method": "apg"}}, grid.paper)


def _satellites(grid: Grid) -> Variants:
    streams: dict[str, Changes] = {
        f"{title(data)} B0-T{n}": {"data": data} for data, n in (("resisc45", 9), ("eurosat", 5))
    }
    rows = {title("joint"): {"method": "joint"}} | _RIVALS | {"APG": {"method": "apg"}}
    return _compared(grid, streams, rows, grid.paper)


def _from_scratch(grid: Grid) -> Variants:
    data = "digits" if grid.base.scale == "demo" else "fashion-mnist"
    streams: dict[str, Changes] = {
        f"{title(data)} B4-T3": {"data": data, "first_task": 4, "tasks": 4}
    }
    if grid.paper:
        streams = {
            f"{title(data)} B50-T{n}": {"data": data, "first_task": 50, "tasks": n + 1}
            for data in ("cifar100", "imagenet100")
            for n in (5, 10)
        }
    rows: dict[str, Changes] = {
        "Fine-tuning (all logits)": {"method": "finetune", "train_logits": "seen"},
        title("finetune"): {"method": "finetune"},
        _WITHOUT: {"method": "apg", "generated_prompts": 0},
        "APG": {"method": "apg"},
    }
    vit = "scratch" if grid.paper else "scratch-small"
    own = configure(grid.base.scale, backbone=vit, method="apg")
    vit_of = {"backbone": vit, "image_size": own.image_size, "generator_block": own.generator_block}
    return _compared(grid, streams, {name: {**row, **vit_of} for name, row in rows.items()})


def _unlike(grid: Grid) -> Variants:
    streams: dict[str, Changes] = {title(grid.base.data): grid.short}
    if grid.base.scale != "demo":
        more = {} if grid.paper else {"test_per_class": 60}
        streams["Fashion-MNIST"] = {"data": "fashion-mnist", "tasks": 5, **more}
    rows = {_WITHOUT: {"method": "apg", "generated_prompts": 0}, "APG": {"method": "apg"}}
    return _compared(grid, streams, _RIVALS | rows)


def _table(number: str | None, found: Found) -> Table:
    rows = [
        {"Stream": stream, "Method": row} | {name: r.get(m) for m, name in _STAGES.items()}
        for (stream, row), records in found.items()
        for r in records or [{}]
    ]
    beside = _published(number) if number else None
    return Table(pd.DataFrame(rows), labels=2, beside=beside, runs=all_records(found))


def _draw_a5(found: Found) -> Table:
    rows = [
        {"Losses": f"{name}: {losses}"} | {label: r.get(m) for m, label in _STAGES.items()}
        for (name, losses), records in found.items()
        for r in records or [{}]
    ]
    theirs = _published("A5").loc[[name.lower() for name, _ in found]]
    beside = theirs.set_axis([f"{name}: {losses}" for name, losses in found])
    return Table(pd.DataFrame(rows), beside=beside, runs=all_records(found))


def _published(number: str) -> pd.DataFrame:
    rows = published().query("paper == 'apg' and table == @number and backbone != 'tiny-imagenet'")
    stream = rows["benchmark"].map(title) + " " + rows["variant"]
    index = rows["variant"] if number == "A5" else [stream, rows["method"].map(title)]
    values = rows.pivot_table(index=index, columns="metric", values="value")
    return values.filter(_STAGES).rename(columns=lambda metric: f"{_STAGES[metric]}, paper")


def _draw_a2(found: Found) -> Plot:
    names = {"generator_block": "Blocks below the generator", "generated_prompts": "Prompts"}
    rows = [
        (names[setting], value, *map(record.get, _STAGES))
        for (setting, value), records in found.items()
        for record in records
    ]
    frame = pd.DataFrame(rows, columns=["setting", "value", *_STAGES])
    return sweep_plot(frame, all_records(found))


def _losses(found: Found) -> str:
    rows = {name: records for (name, _), records in found.items()}
    claims = (
        ("L_conC guards the head", "c-2", "c-1"),
        ("The generator, with L_conA, helps", "c-3", "c-2"),
        ("L_conA helps", "Full", "c-6"),
        ("L_attn and L_tri help", "Full", "c-3"),
    )
    return "\n".join(
        f"- {words}: {verdict(rows[better], rows[worse], 'average_accuracy')}."
        for words, better, worse in claims
    )


def _sweeps(found: Found) -> str:
    lines, error = [], standard_error(all_records(found), "average_accuracy")
    for setting in dict.fromkeys(setting for setting, _ in found):
        means = {
            v: fmean(r["average_accuracy"] for r in rs)
            for (k, v), rs in found.items()
            if k == setting
        }
        lines.append(
            f"- The best `{setting}` is {max(means, key=means.__getitem__)}. Best and worst are "
            f"{max(means.values()) - min(means.values()):.1f} points apart, and one accuracy has "
            f"a standard error of {error:.1f}."
        )
    return "\n".join(lines)


def _clusters(found: Found) -> str:
    scores = (
        probed(found, "generated_prompts").groupby("features", sort=False)["separation"].first()
    )
    values = ", ".join(f"{score:.2f} {stage}" for stage, score in scores.dropna().items())
    return f"- Generated prompts' separation by class (1 is best, 0 overlaps): {values or 'none'}."


def _against_apg(found: Found) -> str:
    return "\n".join(
        f"- On {stream}, APG's last stage is above that of {row}: "
        f"{verdict(apg[: len(records)], records[: len(apg)], 'last_accuracy')}."
        for (stream, row), records in found.items()
        if row not in ("APG", title("joint")) and records and (apg := found[stream, "APG"])
    )


def _comparison(variants: Callable[[Grid], Variants], number: str | None = None) -> Experiment:
    return Experiment(variants, partial(_table, number), _against_apg, True)


APG = {
    "table-a5": Experiment(_a5, _draw_a5, _losses, partial=True),
    "fig-a2": Experiment(_a2, _draw_a2, _sweeps),
    "fig-a3": Experiment(
        _a3, lambda f: embedding_plot(probed(f, "generated_prompts"), all_records(f)), _clusters
    ),
    "table-a4": _comparison(_imagenet_r, "A4"),
    "table-a2": _comparison(_satellites, "A2"),
    "from-scratch": _comparison(_from_scratch),
    "unlike-data": _comparison(_unlike),
}
