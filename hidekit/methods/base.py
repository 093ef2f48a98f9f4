"""The one contract of a method, which hidekit's own and its users' follow alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hidekit.backbone.bank import Bank
from hidekit.core import settings
from hidekit.core.errors import HidekitError, listing
from hidekit.core.hardware import generator
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods import fingerprint, trainer
from hidekit.methods.optimiser import Log, Optimiser
from hidekit.methods.presets import Defaults, Situation, Values
from hidekit.methods.toolkit import Toolkit

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

Config = settings.Settings


class Prediction(NamedTuple):
    logits: Tensor  # [N, classes seen]
    tasks: Tensor  # The task inferred for each image: [N]
    features: Tensor  # What the head read: [N, width]


@dataclass
class GeneralSettings(trainer.Prefix, trainer.ChosenOptimiser, trainer.Loop):
    """What a user's subclass of `Method` has, beside the settings that it declares."""


class Method(Toolkit):
    """Subclass it with `learn` and `score`, and give the class to `hidekit.run` as `method`.

    Each task is learned by a new instance. Only the tensors in `kept` carry over, so a run that
    was resumed or reloaded cannot differ from one that was not.

    A nested `Settings` class declares further settings, and a nested `ReadoutSettings` those that
    no training reads. A class that declares a `version` has its runs stored and found again.
    """

    name: ClassVar[str] = ""
    title: ClassVar[str] = ""
    colour: ClassVar[str] = ""
    version: ClassVar[object] = None
    stores_images: ClassVar[bool] = False  # Pixels in `kept` are noticed without it.
    recipes: ClassVar[tuple[str, ...]] = ("standard", "released")
    trains: ClassVar[bool] = True  # Whether it has the training loop's settings. This is derived.
    common_defaults: ClassVar[Values] = {}  # For settings that every run has.
    shapes_model: ClassVar[tuple[str, ...]] = ()  # Readout settings that `Run.learn` must keep.
    Settings: ClassVar[Any] = GeneralSettings

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("hidekit."):
            cls.trains = issubclass(cls.Settings, trainer.Loop)
        else:
            fingerprint.register(cls)

    def __init__(self, config: Config, bank: Bank, kept: State, task_sizes: list[int]) -> None:
        self.config, self.kept, self._bank = config, kept, bank
        self.task_sizes = task_sizes  # Of the tasks so far, with the one being learned.
        self.training_log = Log()

    def learn(self, task: Task) -> None:
        """Update `kept` from `task.images` and `task.labels`, which count over all classes."""
        raise HidekitError(f"{type(self).__name__} must define learn(self, task).")

    def score(self, features: Tensor) -> Tensor:
        """Logits [N, classes seen] for `features` [N, width]."""
        raise HidekitError(f"{type(self).__name__} must define score(self, features).")

    def features(self, images: Sequence[Image]) -> Tensor:
        """What `score` receives. By default, the frozen backbone's features."""
        return self._bank.uninstructed(images)

    def features_in_tasks(self, images: Sequence[Image], tasks: Tensor) -> Tensor:
        """The same, if each image's task were known."""
        return self.features(images)

    def prediction(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        """Without a router, an image's task is that of its best class."""
        logits = self.checked_scores(features := self.features(images))
        return Prediction(logits, class_tasks(self.task_sizes)[logits.argmax(1)], features)

    def learned_prompts(self) -> Tensor:
        """One for each task or each member of a pool."""
        if "prompts" not in self.kept:
            raise HidekitError(f"{self.config.method} keeps no prompts.")
        return self.kept["prompts"]

    # What a method can call.

    @cached_property
    def bank(self) -> Bank:
        return self._bank

    @property
    def backbone(self) -> "Backbone":
        """The frozen ViT: `backbone(pixels, prefix)`, with a `width` and a `device`."""
        return self._bank.backbone

    def extract(self, images: Sequence[Image], forward: Callable[[Tensor], Tensor]) -> Tensor:
        """`forward(pixels)` over `images`, in batches, without gradients, as a CPU tensor."""
        return self._bank.passing(images, lambda pixels, _: forward(pixels))

    def train(
        self, task: Task, loss: Callable[[Tensor, Tensor], Any], *groups: tuple[Tensor, float]
    ) -> None:
        """Minimise `loss(pixels, labels)` by the run's recipe. The labels count within the task.

        The loss is a tensor or a dict of named terms. Each group is a tensor on the backbone's
        device and its learning rate.
        """
        tensors = [([tensor.requires_grad_()], lr) for tensor, lr in groups]
        self.minimise(task, lambda batch: loss(batch.pixels, batch.labels), self.optimiser(tensors))

    def optimiser(
        self, groups: list[tuple[list[Tensor], float]], fused: bool | None = None
    ) -> Optimiser:
        """The optimiser that the settings ask for, over groups of tensors and their rates."""
        chosen = self.config.of_method
        kind, decay = chosen.get("optimiser", "adam"), chosen.get("weight_decay")
        return Optimiser(groups, self._bank.precision, kind, fused, self.config.clip, decay)

    def minimise(
        self, task: Task, loss: trainer.Loss, optimiser: Optimiser, **changes: Any
    ) -> None:
        """`train`, with whole batches and any of `trainer.train`'s other arguments."""
        usual: dict[str, Any] = {"config": self.config, "backbone": self.backbone}
        trainer.train(task, loss, optimiser, log=self.training_log, **usual | changes)

    def append(self, name: str, rows: Tensor) -> Tensor:
        """Add `rows` to `kept[name]`, where that is: on the CPU, between tasks."""
        old = self.kept.get(name)
        self.kept[name] = rows if old is None else torch.cat([old, rows.to(old.device)])
        return self.kept[name]

    def checked_scores(self, features: Tensor) -> Tensor:
        return self.checked("score", self.score(features), len(features), sum(self.task_sizes))

    def checked(self, hook: str, scores: Any, images: int, *columns: int) -> Tensor:
        scores, name = torch.as_tensor(scores).float().cpu(), f"{type(self).__name__}.{hook}"
        if list(scores.shape) not in (wanted := [[images, count] for count in columns]):
            raise HidekitError(
                f"{name} must give {' or '.join(map(str, wanted))}, a row of scores for each "
                f"image, not {list(scores.shape)}."
            )
        if scores.isnan().any():
            raise HidekitError(f"{name} gave NaN.")
        return scores

    # What the rest of hidekit asks of a method's class.

    @classmethod
    def shipped_base(cls) -> type["Method"]:
        """The class itself if it is hidekit's, or else the one of hidekit's that it extends."""
        bases = (base for base in cls.__mro__ if base.__module__.startswith("hidekit."))
        return next(base for base in bases if issubclass(base, Method))

    @classmethod
    def added_settings(cls) -> dict[str, settings.Setting]:
        """The settings that a user's class declares, or gives another default."""
        shipped, added = cls.shipped_base(), {}
        inherited = settings.declared(shipped.Settings)
        for base in reversed([base for base in cls.__mro__ if base not in shipped.__mro__]):
            for title in ("Settings", "ReadoutSettings"):
                holder = vars(base).get(title, object)
                _check_no_function(base, holder)
                for name, setting in settings.declared(holder).items():
                    if name not in inherited:
                        _check_free(base, name, name in settings.declared(settings.Common))
                        added[name] = setting._replace(readout=title == "ReadoutSettings")
                    elif name in vars(holder) or not issubclass(holder, Defaults):
                        general = name in settings.declared(trainer.Loop) or shipped is Method
                        _check_free(base, name, not general and not issubclass(holder, Defaults))
                        added[name] = inherited[name]._replace(default=setting.default)
        return added

    @classmethod
    def declared_settings(cls) -> dict[str, settings.Setting]:
        """Every setting that the method reads, beside those that all runs have."""
        shipped = settings.declared(cls.shipped_base().Settings)
        unread = cls.shipped_base().Settings._unread
        return {k: v for k, v in shipped.items() if k not in unread} | cls.added_settings()

    @classmethod
    def resolve_settings(cls, case: Situation, given: Values) -> Values:
        """The method's settings: those `given`, else a user's class's defaults, else hidekit's."""
        declared = cls.declared_settings()
        chosen = {name: setting.default for name, setting in cls.added_settings().items()}
        chosen |= {name: value for name, value in given.items() if name in declared}
        values = cls.shipped_base().Settings.resolve(case, chosen)
        return {name: settings.convert(name, values[name], declared[name]) for name in declared}

    @classmethod
    def check_settings(cls, config: Config) -> None:
        """Refuse settings that cannot work together."""
        if cls.trains and config.accumulate > config.batch_size:
            raise HidekitError(
                f"accumulate={config.accumulate} exceeds batch_size={config.batch_size}."
            )

    @classmethod
    def needs_two_classes(cls, config: Config) -> bool:
        """Whether it predicts with a head that learns only from contrasts within a task."""
        return False

    @classmethod
    def training_name(cls, config: Config, named: Values) -> Values:
        """`named` holds the method and its training's settings. Leave out those with no effect."""
        if cls.trains and config.schedule != "step":
            return without(named, "decay_at")
        return named

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        """About how many forward passes a run makes of each training and of each test image."""
        stages = 1 + config.interim_share * (config.tasks - 1) / 2
        return 1 + trainer.STEP_PASSES * config.keep_patches * config.epochs, stages

    @classmethod
    def variant_title(cls, config: Config) -> str:
        """Its name in a figure, with whatever `config` switches off."""
        return cls.title


def _check_no_function(method: type, holder: type) -> None:
    """A user's defaults are values. Only hidekit's own `set_defaults` are ever called."""
    function = getattr(holder, "set_defaults", None)
    if function and not function.__module__.startswith("hidekit."):
        raise HidekitError(
            f"{method.__name__}'s set_defaults would never be called. Write each default in "
            f"{holder.__name__} as a value, such as lr = 0.01, or give it to the run."
        )


def _check_free(method: type, name: str, taken: bool) -> None:
    if taken:
        raise HidekitError(
            f"{method.__name__} declares {name}, which is already a setting. If yours means "
            f"something else, rename it; if it means the same, give {name}= to the run."
        )


def without(named: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key not in keys}


def learn_task(method: Method, task: Task, saves: Path | None = None) -> State:
    """What `method` keeps after `task`. A long training leaves its epochs in `saves`."""
    if fingerprint.is_users(method.config.method):
        saves = None  # A user's loss may hold state that a saved epoch would lack.
    method.training_log = Log(task.index, saves)
    with seeded(method, "own", task.index):
        method.learn(task)
    if others := [name for name, value in method.kept.items() if not isinstance(value, Tensor)]:
        raise HidekitError(f"Only tensors can be kept, and these are not: {listing(others)}.")
    return {name: tensor.detach().cpu() for name, tensor in method.kept.items()}


@contextmanager
def seeded(method: Method, *purpose: object) -> Iterator[None]:
    """Turn gradients on. In a user's code, make plain `torch.rand` follow the run's seed."""
    is_users = fingerprint.is_users(method.config.method)
    with torch.random.fork_rng(enabled=is_users), torch.enable_grad():
        if is_users:
            torch.manual_seed(generator(method.config.seed, *purpose).initial_seed())
        yield


def pack(name: str, items: Sequence[Any]) -> State:
    """Named tuples of tensors as `name.index.field`."""
    return {
        f"{name}.{index}.{field}": tensor
        for index, item in enumerate(items)
        for field, tensor in item._asdict().items()
    }


def unpack(state: State, name: str, kind: Any) -> Iterator[Any]:
    for index in count():
        if f"{name}.{index}.{kind._fields[0]}" not in state:
            return
        yield kind(*(state[f"{name}.{index}.{field}"] for field in kind._fields))
