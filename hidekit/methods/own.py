"""A user's own method, and what lets a run treat it like the others."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hidekit import naming
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.errors import HidekitError, listing
from hidekit.hardware import generator
from hidekit.methods import trainer
from hidekit.methods.base import Kept, State

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone


class Method:
    """Subclass it with `learn` and `score`, and give the class to `hidekit.run` as `method`.

    Each task is learned by a new instance. Only the tensors in `kept` carry over, so a run that
    was resumed or reloaded cannot differ from one that was not.
    """

    def __init_subclass__(cls) -> None:
        naming.DEFINED.append(cls)

    def __init__(self, config: Config, bank: Bank, kept: State) -> None:
        self.config, self.kept, self._bank = config, kept, bank

    def learn(self, task: Task) -> None:
        """Update `kept` from `task.images` and `task.labels`, which count over all classes."""
        raise HidekitError(f"{type(self).__name__} must define learn(self, task).")

    def score(self, features: Tensor) -> Tensor:
        """Logits [N, classes seen] for `features` [N, width]."""
        raise HidekitError(f"{type(self).__name__} must define score(self, features).")

    def features(self, images: Sequence[Image]) -> Tensor:
        """What `score` receives. By default, the frozen backbone's features."""
        return self._bank.uninstructed(images)

    @property
    def backbone(self) -> "Backbone":
        """The frozen ViT: `backbone(pixels, prefix)`, with a `width` and a `device`."""
        return self._bank.backbone

    def extract(self, images: Sequence[Image], forward: Callable[[Tensor], Tensor]) -> Tensor:
        """`forward(pixels)` over `images`, in batches, without gradients, as a CPU tensor."""
        return self._bank.passing(images, lambda pixels, _: forward(pixels))

    def train(
        self, task: Task, loss: Callable[[Tensor, Tensor], Tensor], *groups: tuple[Tensor, float]
    ) -> None:
        """Minimise `loss(pixels, labels)` by the run's recipe. The labels count within the task.

        Each group is a tensor on the backbone's device and its learning rate.
        """
        tensors = [([tensor.requires_grad_()], lr) for tensor, lr in groups]
        optimiser, stage = (
            trainer.Optimiser(tensors, self._bank.precision),
            f"task {task.index + 1}",
        )
        trainer.train(
            task, lambda b: loss(b.pixels, b.labels), optimiser, self.config, self.backbone, stage
        )

    def append(self, name: str, rows: Tensor) -> None:
        """Add `rows` to `kept[name]`."""
        self.kept[name] = torch.cat([self.kept[name], rows.cpu()]) if name in self.kept else rows


class Own(Kept):
    """Runs a `Method`, and checks what it gives."""

    def __init__(self, config: Config, bank: Bank, method: type) -> None:
        super().__init__(config, bank)
        self._method = method

    def learn(self, task: Task) -> None:
        user = self._user()
        with torch.random.fork_rng():  # So that plain torch.rand follows the seed, and resumes.
            torch.manual_seed(generator(self.config.seed, "own", task.index).initial_seed())
            user.learn(task)
        if others := [name for name, value in user.kept.items() if not isinstance(value, Tensor)]:
            raise HidekitError(f"Only tensors can be kept, and these are not: {listing(others)}.")
        sizes = self.append("task_sizes", torch.tensor([len(task.classes)]))
        self.kept = {f"own.{k}": v.detach().cpu() for k, v in user.kept.items()}
        self.kept["task_sizes"] = sizes

    @torch.no_grad()
    def features(self, images: Sequence[Image]) -> Tensor:
        return self._user().features(images)

    @torch.no_grad()
    def score(self, features: Tensor) -> Tensor:
        logits = self._user().score(features).float().cpu()
        wanted, name = [len(features), int(self.kept["task_sizes"].sum())], self._method.__name__
        if list(logits.shape) != wanted:
            raise HidekitError(
                f"{name}.score must give {wanted}, a logit for each image and each class seen, "
                f"not {list(logits.shape)}."
            )
        if logits.isnan().any():
            raise HidekitError(f"{name}.score gave NaN.")
        return logits

    def _user(self) -> Method:
        kept = {k.removeprefix("own."): v for k, v in self.kept.items() if k.startswith("own.")}
        return self._method(self.config, self.bank, kept)
