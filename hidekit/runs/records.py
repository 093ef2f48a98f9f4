"""A run's record as others read it: what to call it, and where it came from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from hidekit.core.errors import HidekitError
from hidekit.methods import METHODS
from hidekit.runs.config import PATHS, Config

Record = dict[str, Any]
Runs = Any
"""A run or a record, several of either, or a data frame with a `run` column."""

SHIPPED, HERE = "shipped", "made here"
_TITLES = {
    **{"dinov2-small": "DINOv2-S", "dinov2-base": "DINOv2-B", "sup-21k": "Sup-21K"},
    **{"sup-21k-1k": "Sup-21K+1K", "ibot-21k": "iBOT-21K", "ibot-1k": "iBOT-1K"},
    **{"dino-1k": "DINO-1K", "moco-1k": "MoCo-1K", "cifar100": "CIFAR-100", "pacs": "PACS"},
    **{"imagenet-r": "ImageNet-R", "cub200": "CUB-200", "five-datasets": "5-Datasets"},
    **{"fashion-mnist": "Fashion-MNIST", "eurosat": "EuroSAT", "resisc45": "RESISC45"},
    **{"imagenet100": "ImageNet-100", "cifar100-superclasses": "CIFAR-100 superclasses"},
}


def as_records(source: Runs) -> list[Record]:
    if "run" in getattr(source, "columns", ()):
        source = source["run"].dropna()
    several = isinstance(source, Iterable) and not isinstance(source, Mapping | str)
    records = [getattr(item, "record", item) for item in (source if several else [source])]
    for record in records:
        if not (isinstance(record, dict) and "config" in record):
            raise HidekitError(
                f"Expected a run, its record or a list of them, not {type(record).__name__}."
            )
    return records


def config_of(record: Record) -> Config:
    return Config(**record["config"])


def source_of(record: Record) -> str:
    return record.get("source", HERE)


def title(name: str) -> str:
    """A method, backbone or data set as papers spell it."""
    if name in METHODS:
        return METHODS[name].title
    return _TITLES.get(short := PurePath(name).name, short)


def method_title(config: Config) -> str:
    """With whatever is switched off. A user's method goes by its class's name."""
    method = METHODS.get(config.method)
    name = method.variant_title(config) if method else config.method.partition("@")[0]
    name += "".join(f", {key}={value}" for key, value in config.own.items())
    return (
        name
        + ", fast recipe" * (config.recipe == "fast")
        + ", task given" * (config.scenario == "task")
    )


def describe(records: Sequence[Record]) -> str:
    """What a figure must state: the scale, data, backbone, seeds, and whose runs they are."""
    configs = [config_of(record) for record in records]

    def each(values: Iterable[str]) -> str:
        return ", ".join(dict.fromkeys(values))

    places = Counter(
        place[:3] for place in {(c.method, c.data, c.backbone, c.seed) for c in configs}
    )
    fewest, seeds = min(places.values()), max(places.values())
    methods = [c.method.partition("@")[0] for c in configs]
    who = each(methods) if len({*methods}) <= 4 else f"{len({*methods})} methods"
    for recipe, count in Counter(c.recipe for c in configs if c.recipe != "standard").items():
        who += f" ({'partly ' * (count < len(configs))}{recipe} recipe)"
    data = each(PurePath(c.data).name for c in configs)
    if cut := {
        len(r["classes"]) for r, c in zip(records, configs, strict=True) if c.classes_per_task
    }:
        data += f", cut to {' or '.join(map(str, sorted(cut)))} classes"
    data += ", added to an earlier run and scored alone" * any(c.continues for c in configs)
    if (scenario := each(c.scenario for c in configs)) in ("task", "domain"):
        data += f", {scenario}-incremental"
    data += " (validation images)" * all(c.split == "validation" for c in configs)
    sources = Counter(source for _, source in {(r["id"], source_of(r)) for r in records})
    parts = [
        who,
        each(c.scale for c in configs) + " scale",
        data,
        each(f"{PurePath(c.backbone).name} at {c.image_size} px" for c in configs),
        f"{fewest} to " * (fewest < seeds) + (f"{seeds} seeds" if seeds > 1 else "1 seed"),
        ", ".join(f"{n} run{'s' * (n > 1)} {source}" for source, n in sorted(sources.items())),
    ]
    return " · ".join(parts)


def portable(record: Record) -> Record:
    """The record as others should see it: with paths cut down to their last name."""
    config = dict(record["config"])
    config |= {k: Path(config[k]).name for k in PATHS if Path(config.get(k) or "").is_absolute()}
    return {key: value for key, value in record.items() if key != "run_dir"} | {"config": config}
