"""The experiments of APG's supplement."""

from collections.abc import Mapping
from functools import partial

import pandas as pd
import seaborn as sns

from hidekit import figures, probes
from hidekit.core.files import runs_folder
from hidekit.methods.presets import Values
from hidekit.runs.records import title
from hidekit.runs.shelf import Shelf, shape
from hidekit.study.definitions import SMALL_SCALES, Drawn, Figure, figure
from hidekit.study.findings import judge, judge_gains
from hidekit.study.grid import Grid
from hidekit.study.scope import Scope
from hidekit.study.tables import tabulate

_STAGES = {"average_accuracy": "Avg. over stages", "last_accuracy": "Last stage"}


def swept(study: Scope) -> Values:
    """The run that the sweeps vary. The supplement's is from scratch; a CPU's is pretrained."""
    stream = study.short
    if study.scale == "paper":
        stream = {"backbone": "scratch", "first_task": 50, "tasks": 11}
    (settings,) = study.streams({"": stream}).values()
    return {"method": "apg", **settings}


@figure("table-a2", optional_at=SMALL_SCALES)
def table_a2(study: Scope) -> Figure:
    VARIANTS = {
        "Linear (control)": {"method": "linear"},
        "L2P": {"method": "l2p"},
        "DualPrompt": {"method": "dualprompt"},
        "HiDe-Prompt": {"method": "hide"},
        "APG without generator": {"method": "apg", "generated_prompts": 0},
        "APG": {"method": "apg"},
    }
    STREAMS: dict = {"EuroSAT B0-T5": {"data": "eurosat", "tasks": 5}}
    if study.scale == "overnight":
        STREAMS["EuroSAT B0-T5"]["train_per_class"] = 500
    if study.scale == "paper" or study.whole_grid:
        STREAMS["RESISC45 B0-T9"] = {"data": "resisc45", "tasks": 9}
        VARIANTS[figures.title("joint")] = {"method": "joint"}

    grid = Grid(VARIANTS, stream=study.streams(STREAMS), seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        others = [name for name in VARIANTS if name not in ("APG", figures.title("joint"))]
        claims = {f"Does APG end above {name}?": ("APG", name, "last_accuracy") for name in others}
        metrics = ["average_accuracy", "last_accuracy"]
        table = tabulate(results, metrics, within="stream", paper="A2")
        return table, judge(results, claims, paper="A2")

    return Figure(grid, draw)


@figure("table-a5")
def table_a5(study: Scope) -> Figure:
    VARIANTS = {
        "c-1: L_cls alone": {"generated_prompts": 0, "conc_weight": 0},
        "c-2: and L_conC": {"generated_prompts": 0},
        "c-3: and the generator, with L_conA": {"attn_weight": 0, "tri_weight": 0},
        "c-4: all but L_tri": {"tri_weight": 0},
        "c-5: all but L_attn": {"attn_weight": 0},
        "c-6: all but L_conA": {"cona_weight": 0},
        "Full": {},
    }
    STREAM = study.short
    if study.scale == "paper":
        STREAM = {"backbone": "scratch", "first_task": 50, "tasks": 11}

    grid = Grid(VARIANTS, method="apg", stream=study.streams({"": STREAM}), seed=study.seeds)

    def draw(results: pd.DataFrame) -> Drawn:
        c1, c2, c3, *_, c6, full = VARIANTS
        claims = {
            "Does L_conC guard the head?": (c2, c1, "average_accuracy"),
            "Does the generator help?": (c3, c2, "average_accuracy"),
            "Does L_conA help?": (full, c6, "average_accuracy"),
            "Do L_attn and L_tri help?": (full, c3, "average_accuracy"),
        }
        table = tabulate(results, ["average_accuracy", "last_accuracy"], paper="A5")
        return table, judge(results, claims, paper="A5")

    return Figure(grid, draw)


@figure("fig-a2")
def fig_a2(study: Scope) -> Figure:
    """The generator's block, and its number of prompts."""
    job = None
    if study.config.backbone.startswith("/"):  # Only its files can tell its depth.
        job = Shelf(runs_folder()).job(study.config)
    _, depth, _ = shape(study.config, job.bank if job else None)
    of_twelve = (7, 8, 9, 10) if study.scale == "paper" else (4, 6, 8, 10)
    values = {
        "generator_block": sorted({max(1, block * depth // 12) for block in of_twelve}),
        "generated_prompts": [0, 1, 2, 4],
    }
    variants = {f"{key}={value}": {key: value} for key in values for value in values[key]}

    def draw(results: pd.DataFrame) -> Drawn:
        results[["setting", "value"]] = results["variant"].str.split("=", expand=True)
        results = results[results.duplicated("setting", keep=False)]  # One value makes no line.
        if results.empty:
            return None, None
        frame = results.astype({"value": int}).rename(columns=_STAGES)
        frame = frame.melt(["setting", "value"], list(_STAGES.values()), "metric", "accuracy")
        looks = {
            "hue": "metric",
            "style": "metric",
            "markers": True,
            "facet_kws": {"sharex": False},
        }
        panels = sns.relplot(frame, x="value", y="accuracy", col="setting", kind="line", **looks)
        panels.set_titles("{col_name}").set_axis_labels("", "Accuracy (%)")
        return figures.finish(panels, frame, results), None

    return Figure(Grid(variants, **swept(study)), draw)


@figure("fig-a3")
def fig_a3(study: Scope) -> Figure:
    EMBEDDING = "tsne"  # Or "umap".
    STREAM = study.short if study.scale == "overnight" else {}
    if study.scale == "paper":
        STREAM = {"data": "imagenet100", "backbone": "scratch", "first_task": 50, "tasks": 11}

    embed = partial(probes.generated_prompts, method=EMBEDDING)
    grid = Grid(["apg"], stream=study.streams({"": STREAM}), probes=[embed])

    def draw(results: pd.DataFrame) -> Drawn:
        (run,) = results["run"]
        points = embed(run)
        last = points["separation"].iloc[-1]
        row = {"difference": last, "low": last, "high": last, "claimed": True, "digits": 2}
        apart = pd.DataFrame(row, ["After the last task, is the classes' separation above 0?"])
        return figures.embedding_plot(points, run), judge_gains(apart.dropna(), run)

    return Figure(grid, draw)


@figure("from-scratch")
def from_scratch(study: Scope) -> Figure:
    VARIANTS = {
        "Fine-tuning (all logits)": {"method": "finetune", "train_logits": "seen"},
        "Fine-tuning": {"method": "finetune"},
        "APG without generator": {"method": "apg", "generated_prompts": 0},
        "APG": {"method": "apg"},
    }
    DATA = "digits" if study.scale == "demo" else "fashion-mnist"
    STREAMS = {f"{figures.title(DATA)} B4-T3": {"data": DATA, "first_task": 4, "tasks": 4}}
    MODEL: dict = {"backbone": "scratch-small", "image_size": 28, "generator_block": 4}
    if study.scale == "overnight":  # A small transformer has no use for that scale's 224 px.
        MODEL["scale"] = "laptop"
    if study.scale == "paper":
        MODEL = {"backbone": "scratch"}
        STREAMS = {
            f"{figures.title(data)} B50-T{n}": {"data": data, "first_task": 50, "tasks": n + 1}
            for data in ("cifar100", "imagenet100")
            for n in (5, 10)
        }

    grid = Grid(VARIANTS, stream=study.streams(STREAMS), seed=study.seeds, **MODEL)

    def draw(results: pd.DataFrame) -> Drawn:
        *others, last = VARIANTS
        claims = {f"Does {last} end above {n}?": (last, n, "last_accuracy") for n in others}
        table = tabulate(results, ["average_accuracy", "last_accuracy"], within="stream")
        return table, judge(results, claims)

    return Figure(grid, draw)


def _against_rivals(
    study: Scope, streams: Mapping[str, Values], more: Values, paper: str | None = None
) -> Figure:
    """APG beside the control, L2P, DualPrompt and `more`."""
    rivals = {title(name): {"method": name} for name in ("linear", "l2p", "dualprompt")} | more
    beaten = [name for name in rivals if name != title("joint")]
    claims = {f"Does APG end above {name}?": ("APG", name, "last_accuracy") for name in beaten}
    grid = Grid(
        rivals | {"APG": {"method": "apg"}}, stream=study.streams(streams), seed=study.seeds
    )

    def draw(results: pd.DataFrame) -> Drawn:
        table = tabulate(results, list(_STAGES), within="stream", paper=paper)
        return table, judge(results, claims, paper=paper)

    return Figure(grid, draw)


@figure("table-a4", optional_at=SMALL_SCALES)
def table_a4(study: Scope) -> Figure:
    streams = {f"ImageNet-R B0-T{n}": {"data": "imagenet-r", "tasks": n} for n in (5, 10, 20)}
    bounds = {title(name): {"method": name} for name in ("finetune", "joint")}
    return _against_rivals(study, streams, bounds, "A4")


@figure("unlike-data")
def unlike_data(study: Scope) -> Figure:
    streams = {title(study.config.data): study.short}
    if study.scale != "demo":
        fewer = {} if study.scale == "paper" else {"test_per_class": 60}
        streams["Fashion-MNIST"] = {"data": "fashion-mnist", "tasks": 5, **fewer}
    without = {"APG without generator": {"method": "apg", "generated_prompts": 0}}
    return _against_rivals(study, streams, without)
