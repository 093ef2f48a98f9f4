"""A run's record as others read it: what to call it, and where it came from."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from hidekit.core.errors import HidekitError
from hidekit.methods import METHODS
from hidekit.methods.fingerprint import is_users
from hidekit.runs.config import PATHS, Config

Record = dict[str, Any]
Runs = Any
"""A run or a record, several of either, or a data frame with a `run` column."""

SHIPPED, HERE = "shipped", "made here"
_TITLES = {
    "dinov2-small": "DINOv2-S",
    "dinov2-base": "DINOv2-B",
    "sup-21k": "Sup-21K",
    "sup-21k-1k": "Sup-21K+1K",
    "augreg-21k": "AugReg-21K",
    "ibot-21k": "iBOT-21K",
    "ibot-1k": "iBOT-1K",
    "dino-1k": "DINO-1K",
    "moco-1k": "MoCo-1K",
    "cifar100": "CIFAR-100",
    "cifar100-superclasses": "CIFAR-100 superclasses",
    "imagenet-r": "ImageNet-R",
    "imagenet100": "ImageNet-100",
    "cub200": "CUB-200",
    "five-datasets": "5-Datasets",
    "fashion-mnist": "Fashion-MNIST",
    "eurosat": "EuroSAT",
    "resisc45": "RESISC45",
    "pacs": "PACS",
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
    return Config.from_values(record["config"], record.get("given", {}))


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
    parts = [method.variant_title(config) if method else _method_name(config)]
    parts += [f"{key}={value}" for key, value in config.users_settings.items()]
    if config.recipe == "fast":
        parts.append("fast recipe")
    if config.scenario == "task":
        parts.append("task given")
    return ", ".join(parts)


def task_source(config: Config) -> str:
    """Where an image's inferred task comes from."""
    if config.scenario == "task" or config.of_method.get("router") == "true":
        return "given"
    has_router = not {"router", "shared_blocks"}.isdisjoint(config.of_method)
    if has_router or config.of_method.get("routing") in ("corrected", "latest", "frozen"):
        return "by the router"
    return "by the predicted class"


def _method_name(config: Config) -> str:
    return config.method.partition("@")[0] if is_users(config.method) else config.method


def describe(records: Sequence[Record]) -> str:
    """What a figure must state: the scale, data, backbone, seeds, and whose runs they are."""
    configs = [config_of(record) for record in records]
    methods = [_method_name(config) for config in configs]
    who = _each(methods) if len({*methods}) <= 4 else f"{len({*methods})} methods"
    for recipe, count in Counter(c.recipe for c in configs if c.recipe != "standard").items():
        who += f" ({recipe} recipe)" if count == len(configs) else f" (partly {recipe} recipe)"

    distinct = {(c.method, c.data, c.backbone, c.seed) for c in configs}
    counts = Counter(place[:3] for place in distinct).values()
    seeds = _counted(max(counts), "seed")
    if min(counts) < max(counts):
        seeds = f"{min(counts)} to {seeds}"

    sources = Counter(source for _, source in {(r["id"], source_of(r)) for r in records})
    parts = [
        who,
        _each(c.scale for c in configs) + " scale",
        _describe_data(records, configs),
        _each(f"{PurePath(c.backbone).name} at {c.image_size} px" for c in configs),
        seeds,
        ", ".join(f"{_counted(n, 'run')} {source}" for source, n in sorted(sources.items())),
    ]
    return " · ".join(parts)


def _describe_data(records: Sequence[Record], configs: list[Config]) -> str:
    data = _each(PurePath(c.data).name for c in configs)
    if cut := {len(r["classes"]) for r in records if r["config"].get("classes_per_task")}:
        data += f", cut to {' or '.join(map(str, sorted(cut)))} classes"
    if any(c.continues for c in configs):
        data += ", added to an earlier run and scored alone"
    if (scenario := _each(c.scenario for c in configs)) in ("task", "domain"):
        data += f", {scenario}-incremental"
    if all(c.split == "validation" for c in configs):
        data += " (validation images)"
    if shares := sorted({c.interim_share for c in configs} - {1}):
        data += f", earlier stages on {' or '.join(f'{s:.0%}' for s in shares)} of the test images"
    return data


def _each(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def portable(record: Record) -> Record:
    """The record as others should see it: with paths cut down to their last name."""
    shown = {key: value for key, value in record.items() if key != "run_dir"}
    for part in ("config", "given"):
        values = record.get(part, {})
        paths = [key for key in PATHS if Path(values.get(key) or "").is_absolute()]
        shown[part] = values | {key: Path(values[key]).name for key in paths}
    return shown
