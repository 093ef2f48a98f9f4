"""What a scale, a data set and a backbone set. Each method's recipes follow these.

A recipe's key is its conditions, all of which must hold for the settings so far. A condition is
`setting=value|value`, the same with `!=`, or one of `SHORTHAND`. Later recipes overrule earlier
ones, and a value may be a function of the settings so far.
"""

from collections.abc import Callable, Mapping
from typing import Any

from hidekit.backbone.weights import UNTRAINED
from hidekit.data import sources

Values = dict[str, Any]
Recipes = Mapping[str, Values]

SCALES: dict[str, Values] = {
    "demo": {"data": "digits", "tasks": 5, "train_per_class": 40, "test_per_class": 20}
    | {"backbone": "dinov2-small"},
    "laptop": {"train_per_class": 50, "test_per_class": 20, "backbone": "dinov2-small"},
    "overnight": {"train_per_class": 100, "interim_share": 0.2},
    "paper": {},
}
_CHARACTERS = {"digits", "rotated-digits", "mnist", "notmnist", "svhn"}
SHORTHAND: dict[str, Callable[[Values], bool]] = {
    "published": lambda s: s["scale"] == "paper" or s["recipe"] == "released",
    "small": lambda s: not SHORTHAND["published"](s),
    # Where a backbone's best try in the study's `tuning` table replaces the small scales' rates.
    "tuned": lambda s: holds("small", s) and holds("scale=laptop|overnight", s),
    "scratch": lambda s: s["backbone"] in UNTRAINED,
    "pretrained": lambda s: s["backbone"] not in UNTRAINED,
    "supervised": lambda s: s["backbone"].startswith("sup-"),
    "characters": lambda s: not _CHARACTERS.isdisjoint(sources.parts(s["data"])),
    "own-data": lambda s: sources.is_users_own(s["data"]),
}

INPUTS: Recipes = {
    "scale=demo|laptop": {"image_size": 112},  # Patches of 8, 14 and 16 pixels all divide it.
    "scale=demo backbone=dinov2-small": {"image_size": 56},
    "scale=demo backbone=sup-21k": {"image_size": 64},
    "scale=laptop backbone=dinov2-small": {"image_size": 84},
    "scale=laptop backbone=sup-21k": {"image_size": 128},
    # Fig. 2, which it serves, reads only the last stage.
    "scale=laptop backbone=facebook/dinov2-base": {"interim_share": 0.2},
    "backbone=scratch-small": {"image_size": 28},
    "small": {"normalise": "native"},
    "data=cifar100": {"normalise": "native"},
    "recipe=released data=cifar100": {"normalise": "cifar100"},
    "published scratch": {"normalise": "native"},
    "recipe=released": {"test_crop": 224 / 256, "shuffle_classes": False},
    "scale=laptop scratch": {"train_per_class": 500, "test_per_class": 200},
    "own-data": {"train_per_class": None, "test_per_class": None},
    "data=eurosat": {"tasks": 5},
    "data=resisc45": {"tasks": 9},
}


def holds(condition: str, settings: Values) -> bool:
    key, equals, values = condition.partition("=")
    if not equals:
        return SHORTHAND[key](settings)
    return (str(settings[key.rstrip("!")]) in values.split("|")) != key.endswith("!")


def of_stream(data: str, scenario: str) -> Values:
    """The tasks and the scenario that the data brings."""
    if len(parts := sources.parts(data)) > 1:
        return {"tasks": len(parts)}
    domains = sources.count_domains(data, scenario == "domain")
    return {"scenario": "domain", "tasks": domains} if domains else {}
