"""The one contract of a method, which hidekit's own and its users' follow alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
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
from hidekit.methods.presets import SHORTHAND, Recipes

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

Config = settings.Settings


class Prediction(NamedTuple):
    logits: Tensor  # [N, classes seen]
    tasks: Tensor  # The task inferred for each image: [N]
    features: Tensor  # What the head read: [N, width]


class Load(NamedTuple):
    """The size of a run, in images."""

    train: float
    test: float
    retested: float  # Test images, counted at each stage that scores them.
    unbanked: float  # Those of all that have no uninstructed feature yet.


class Method:
    """Subclass it with `learn` and `score`, and give the class to `hidekit.run` as `method`.

    Each task is learned by a new instance. Only the tensors in `kept` carry over, so a run that
    was resumed or reloaded cannot differ from one that was not.

    A nested `Settings` class declares what the training reads, and a nested `ReadoutSettings` what
    only follows it. Those and the `recipes` (see `presets`) add to the ones of the base classes.
    """

    name: ClassVar[str] = ""
    title: ClassVar[str] = ""
    colour: ClassVar[str] = ""
    capabilities: ClassVar[tuple[str, ...]] = ()  # Which probes and panels apply, and so on.
    trains: ClassVar[bool] = True  # Whether it has the settings of the training loop.
    without_settings: ClassVar[tuple[str, ...]] = ()  # Those of its base classes that it lacks.
    settled: ClassVar[tuple[str, ...]] = ()  # Readout settings that cannot change between tasks.
    _unsettled: ClassVar[tuple[str, ...]] = ()  # Training settings that can, as the loop's do.
    reusable: ClassVar[str] = ""  # How the kept names begin that no readout setting affects.
    readout_hooks: ClassVar[tuple[str, ...]] = ()  # A variant of only these reuses those.
    recipes: ClassVar[Recipes] = trainer.RECIPES

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("hidekit."):
            fingerprint.DEFINED.append(cls)

    def __init__(self, config: Config, bank: Bank, kept: State) -> None:
        self.config, self.kept, self._bank = config, kept, bank
        self.task_sizes: list[int] = []  # Of the tasks so far, with the one being learned.
        self.reused: State = {}  # From a run that differs only in its readout.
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
        optimiser = Optimiser(tensors, self._bank.precision, clip=self.config.clip)
        self.minimise(task, lambda batch: loss(batch.pixels, batch.labels), optimiser)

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
    @cache
    def declared_settings(cls, holder: str = "") -> dict[str, settings.Setting]:
        """All of them, or those in `Settings` or in `ReadoutSettings`."""
        if not holder:
            return cls.declared_settings("Settings") | cls.declared_settings("ReadoutSettings")
        holders = [trainer.Loop] * (cls.trains and holder == "Settings")
        holders += [vars(base)[holder] for base in cls.__mro__[::-1] if holder in vars(base)]
        found = {key: own for each in holders for key, own in settings.declared(each).items()}
        return {key: own for key, own in found.items() if key not in cls.without_settings}

    @classmethod
    def all_recipes(cls) -> list[Recipes]:
        return [vars(base)["recipes"] for base in cls.__mro__[::-1] if "recipes" in vars(base)]

    @classmethod
    def check_settings(cls, config: Config) -> None:
        """Refuse settings that cannot work together."""
        if config.accumulate > config.batch_size:
            raise HidekitError(
                f"accumulate={config.accumulate} exceeds batch_size={config.batch_size}."
            )
        if config.recipe == "fast" and "fast" not in cls.capabilities:
            raise HidekitError(f"Only hide has a fast recipe; {config.method} takes the others.")
        if SHORTHAND["scratch"](vars(config)) and "scratch" not in cls.capabilities:
            raise HidekitError(
                f"{config.method} needs pretrained weights, which {config.backbone} lacks; "
                "choose from: apg, finetune, joint."
            )

    @classmethod
    def training_name(cls, config: Config, named: dict[str, Any]) -> dict[str, Any]:
        """`named` holds the method and its `Settings`. Leave out those that have no effect."""
        idle = ["decay_at"] * (config.schedule != "step") + ["accumulate"] * (config.accumulate < 2)
        idle += ["first_epochs", "first_lr"] * SHORTHAND["pretrained"](vars(config))
        return without(named, *idle)

    @classmethod
    def cost_in_passes(cls, config: Config, load: Load) -> float:
        """About how many forward passes of one image a whole run takes."""
        return load.train * (trainer.passes_in_training(config) + 1) + load.retested

    @classmethod
    def variant_title(cls, config: Config) -> str:
        """Its name in a figure, with whatever `config` switches off."""
        return cls.title


def without(named: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in named.items() if key not in keys}


def learn_task(method: Method, task: Task, saves: Path | None = None) -> State:
    """What `method` keeps after `task`. A long training leaves its epochs in `saves`."""
    own = fingerprint.is_users(method.config.method)
    method.training_log = Log(task.index, None if own else saves)  # A user's loss may hold state.
    with seeded(method, "own", task.index):
        method.learn(task)
    if others := [name for name, value in method.kept.items() if not isinstance(value, Tensor)]:
        raise HidekitError(f"Only tensors can be kept, and these are not: {listing(others)}.")
    return {name: tensor.detach().cpu() for name, tensor in method.kept.items()}


@contextmanager
def seeded(method: Method, *purpose: object) -> Iterator[None]:
    """In a user's code, plain `torch.rand` follows the run's seed, and so resumes."""
    with torch.random.fork_rng(enabled=(own := fingerprint.is_users(method.config.method))):
        if own:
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
