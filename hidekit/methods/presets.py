"""The defaults that a scale sets, and the situation that each method's defaults follow."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from hidekit.backbone.weights import UNTRAINED
from hidekit.core.errors import HidekitError
from hidekit.core.settings import Settings
from hidekit.data import cifar, photographs, sources
from hidekit.data.division import load_stream

Values = dict[str, Any]

SCALES: dict[str, Values] = {
    "demo": {
        "data": "digits",
        "tasks": 5,
        "train_per_class": 40,
        "test_per_class": 20,
        "backbone": "dinov2-small",
    },
    "laptop": {"train_per_class": 50, "test_per_class": 20, "backbone": "dinov2-small"},
    "overnight": {"train_per_class": 100, "interim_share": 0.2},
    "paper": {},
}
_IMAGE_SIZES = {
    ("demo", "dinov2-small"): 56,
    ("demo", "sup-21k"): 64,
    ("laptop", "dinov2-small"): 84,
    ("laptop", "sup-21k"): 128,
}
_CHARACTERS = {"digits", "rotated-digits", "mnist", "notmnist", "svhn"}


class Situation:
    """What a default may depend on, beside the method's other settings."""

    def __init__(self, common: Settings, use_tuning: bool = True) -> None:
        self._common = common
        self.scale, self.recipe, self.scenario = common.scale, common.recipe, common.scenario
        self.backbone, self.data = common.backbone, _benchmark(common.data)
        self.image_size = common.image_size
        self.released = common.recipe == "released"
        # Whether the papers' settings apply. Otherwise it is those for few and small images.
        self.published = self.released or common.scale == "paper"
        # Whether the rates that won the study's `tuning` table apply.
        self.tuned = use_tuning and not self.published and common.scale != "demo"
        self.scratch = common.backbone in UNTRAINED
        self.supervised = common.backbone.startswith("sup-")
        self.characters = not _CHARACTERS.isdisjoint(sources.parts(common.data))

    @cached_property
    def images_per_task(self) -> float:
        """Training images in an average task. Nothing is downloaded to count them."""
        common = self._common
        if not sources.is_users_own(common.data):
            return published_size(common)[0] / common.tasks
        try:
            return len(load_stream(common).train) / common.tasks
        except HidekitError:  # No run can start from such data, so any number will do.
            return 1


@dataclass
class Defaults:
    """The base of a method's `Settings`, whose `set_defaults` assigns what suits the situation.

    An assignment to a setting that the user gave has no effect. So each line of `set_defaults`
    that reads a setting sees the user's value.
    """

    _unread: ClassVar[tuple[str, ...]] = ()  # Inherited settings that the method has no use for.

    def set_defaults(self, case: Situation) -> None:
        """A subclass calls its parent's first, and then overrules it."""

    @classmethod
    def resolve(cls, case: Situation, given: Values) -> Values:
        settings = cls()
        vars(settings).update(given, _given=set(given))
        settings.set_defaults(case)
        return {name: value for name, value in vars(settings).items() if name != "_given"}

    if not TYPE_CHECKING:  # Seeing this, mypy would accept a mistyped name.

        def __setattr__(self, name: str, value: Any) -> None:
            if name not in vars(self).get("_given", ()):
                super().__setattr__(name, value)


def common_settings(given: Values) -> Settings:
    """The settings that every run has: those `given`, and defaults for the rest."""
    values = SCALES[given["scale"]].copy()
    start = Settings(**values | given)
    case = Situation(start)

    if len(parts := sources.parts(start.data)) > 1:
        values["tasks"] = len(parts)
    elif domains := sources.count_domains(start.data, start.scenario == "domain"):
        values |= {"scenario": "domain", "tasks": domains}
    elif case.data == "eurosat":
        values["tasks"] = 5
    elif case.data == "resisc45":
        values["tasks"] = 9

    if sources.is_users_own(start.data):
        values |= {"train_per_class": None, "test_per_class": None}
    elif case.scale == "laptop" and case.scratch:
        values |= {"train_per_class": 500, "test_per_class": 200}
    if case.scale == "laptop" and case.backbone in ("facebook/dinov2-base", "dino-1k"):
        values["interim_share"] = 0.2  # The figures that these serve read only the last stage.

    if case.backbone == "scratch-small":
        values["image_size"] = 28
    elif case.scale in ("demo", "laptop"):  # Patches of 8, 14 and 16 pixels all divide 112.
        values["image_size"] = _IMAGE_SIZES.get((case.scale, case.backbone), 112)

    if case.released and case.data == "cifar100" and not case.scratch:
        values["normalise"] = "cifar100"
    elif not case.published or case.data == "cifar100" or case.scratch:
        values["normalise"] = "native"
    if case.released:
        values |= {"test_crop": 224 / 256, "shuffle_classes": False}
    return Settings(**values | given)


def published_size(config: Settings) -> tuple[float, float]:
    """The training and test images of a run on named data sets, from their published sizes."""
    train = test = 0.0
    parts = sources.parts(_benchmark(config.data))
    for source in (sources.SOURCES[part] for part in parts if part in sources.SOURCES):
        wanted = (config.classes_per_task or math.inf) * config.tasks / len(parts)
        classes = min(source.classes, wanted)
        train += classes * min(source.train / source.classes, config.train_per_class or math.inf)
        test += classes * min(source.test / source.classes, config.test_per_class or math.inf)
    return train, test


def _benchmark(data: str) -> str:
    """A data set's name, also where the user gave the path of its official files."""
    if data in sources.NAMES:
        return data
    if cifar.is_official(Path(data)):
        return "cifar100"
    return "cub200" if photographs.cub_folder(Path(data)) else data
