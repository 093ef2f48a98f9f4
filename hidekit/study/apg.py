"""The experiments of APG's supplement."""

from typing import Any

import seaborn as sns

from hidekit import figures, probes
from hidekit.methods.presets import Values
from hidekit.runs.records import title
from hidekit.runs.shelf import shape
from hidekit.study.findings import judge
from hidekit.study.grid import Grid, IfRecorded, Shown, figure
from hidekit.study.tables import tabulate

_STAGES = ["average_accuracy", "last_accuracy"]
_RIVALS = {title(name): {"method": name} for name in ("linear", "l2p", "dualprompt")}
_APG = {
    "APG without generator": {"method": "apg", "generated_prompts": 0},
    "APG": {"method": "apg"},
}


def swept(study: Grid) -> Values:
    """The run that the sweeps vary. The supplement's is from scratch; a CPU's is pretrained."""
    theirs = {"backbone": "scratch", "first_task": 50, "tasks": 11}
    (own,) = study.streams({"": theirs if study.scale == "paper" else study.short}).values()
    return {"method": "apg", **own}


@figure("table-a5", partial=True)
def table_a5(study: Grid) -> Shown:
    VARIANTS = {
        "c-1: L_cls alone": {"generated_prompts": 0, "conc_weight": 0},
        "c-2: and L_conC": {"generated_prompts": 0},
        "c-3: and the generator, with L_conA": {"attn_weight": 0, "tri_weight": 0},
        "c-4: all but L_tri": {"tri_weight": 0},
        "c-5: all but L_attn": {"attn_weight": 0},
        "c-6: all but L_conA": {"cona_weight": 0},
        "Full": {},
    }
    stream = study.short
    if study.scale == "paper":
        stream = {"backbone": "scratch", "first_task": 50, "tasks": 11}

    results = study.runs(
        VARIANTS, method="apg", stream=study.streams({"": stream}), seed=study.seeds
    )
    c1, c2, c3, *_, c6, full = VARIANTS
    claims = {
        "Does L_conC guard the head?": (c2, c1, "average_accuracy"),
        "Does the generator help?": (c3, c2, "average_accuracy"),
        "Does L_conA help?": (full, c6, "average_accuracy"),
        "Do L_attn and L_tri help?": (full, c3, "average_accuracy"),
    }
    table = tabulate(results, ["average_accuracy", "last_accuracy"], paper="A5")
    return study.keep("table-a5", table, judge(results, claims, paper="A5"))


@figure("fig-a2")
def fig_a2(study: Grid) -> Shown:
    depth = shape(study.config, None)[1]
    if study.config.backbone.startswith("/"):  # Only its files can tell.
        depth = shape(study.config, getattr(study._library().job(study.config), "bank", None))[1]
    blocks = (7, 8, 9, 10) if study.scale == "paper" else (4, 6, 8, 10)
    values = {"generator_block": sorted({max(1, block * depth // 12) for block in blocks})}
    values["generated_prompts"] = [0, 1, 2, 4]
    results = study.runs({f"{k}={v}": {k: v} for k in values for v in values[k]}, **swept(study))
    results[["setting", "value"]] = results["variant"].str.split("=", expand=True)
    frame = results.astype({"value": int}).melt(["setting", "value"], _STAGES, "metric", "accuracy")
    looks = {"hue": "metric", "style": "metric", "markers": True, "facet_kws": {"sharex": False}}
    grid = sns.relplot(frame, x="value", y="accuracy", col="setting", kind="line", **looks)
    grid.set_titles("{col_name}").set_axis_labels("", "Accuracy (%)")
    return Shown(figures.finish(grid, frame, results))


@figure("fig-a3", probes.generated_prompts)
def fig_a3(study: Grid) -> Shown:
    EMBEDDING = "tsne"  # Or "umap".
    stream = {}
    if study.scale == "paper":
        stream = {"data": "imagenet100", "backbone": "scratch", "first_task": 50, "tasks": 11}

    (run,) = study.runs(["apg"], stream=study.streams({"": stream}))["run"]
    points = probes.generated_prompts(run, method=EMBEDDING)
    return study.keep("fig-a3", figures.embedding_plot(points, run))


def _compared(study: Grid, streams: Any, rows: Any, paper: str | None = None) -> Shown:
    results = study.runs(rows, stream=study.streams(streams), seed=study.seeds)
    others = [name for name in rows if name not in ("APG", title("joint"))]
    claims = {f"Does APG end above {name}?": ("APG", name, "last_accuracy") for name in others}
    table = tabulate(results, _STAGES, within="stream", paper=paper)
    return Shown(table, judge(results, claims, paper=paper))


def _published(study: Grid, number: str, streams: list[tuple[str, int]], *bounds: str) -> Shown:
    kind = str if study.scale == "paper" else IfRecorded
    named = {f"{title(data)} B0-T{n}": {"data": kind(data), "tasks": n} for data, n in streams}
    rows = {title(name): {"method": name} for name in bounds} | _RIVALS | {"APG": _APG["APG"]}
    return _compared(study, named, rows, number)


@figure("table-a4", partial=True)
def table_a4(study: Grid) -> Shown:
    return _published(study, "A4", [("imagenet-r", n) for n in (5, 10, 20)], "finetune", "joint")


@figure("table-a2", partial=True)
def table_a2(study: Grid) -> Shown:
    return _published(study, "A2", [("resisc45", 9), ("eurosat", 5)], "joint")


@figure("from-scratch", partial=True)
def from_scratch(study: Grid) -> Shown:
    VARIANTS = {
        "Fine-tuning (all logits)": {"method": "finetune", "train_logits": "seen"},
        "Fine-tuning": {"method": "finetune"},
        "APG without generator": {"method": "apg", "generated_prompts": 0},
        "APG": {"method": "apg"},
    }
    data = "digits" if study.scale == "demo" else "fashion-mnist"
    STREAMS = {f"{data} B4-T3": {"data": data, "first_task": 4, "tasks": 4}}
    VIT = {"backbone": "scratch-small", "image_size": 28, "generator_block": 4}
    if study.scale == "paper":
        VIT = {"backbone": "scratch"}
        STREAMS = {
            f"{data} B50-T{n}": {"data": data, "first_task": 50, "tasks": n + 1}
            for data in ("cifar100", "imagenet100")
            for n in (5, 10)
        }

    results = study.runs(VARIANTS, stream=study.streams(STREAMS), seed=study.seeds, **VIT)
    *others, last = VARIANTS
    claims = {f"Does {last} end above {name}?": (last, name, "last_accuracy") for name in others}
    table = tabulate(results, ["average_accuracy", "last_accuracy"], within="stream")
    return study.keep("from-scratch", table, judge(results, claims))


@figure("unlike-data", partial=True)
def unlike_data(study: Grid) -> Shown:
    streams = {title(study.config.data): study.short}
    if study.scale != "demo":
        fewer = {} if study.scale == "paper" else {"test_per_class": 60}
        streams["Fashion-MNIST"] = {"data": "fashion-mnist", "tasks": 5, **fewer}
    return _compared(study, streams, _RIVALS | _APG)
