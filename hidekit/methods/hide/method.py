"""HiDe-Prompt's steps joined, as in the paper's Algorithm 1. `hidekit.HiDe` is this class."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from hidekit.core.errors import HidekitError
from hidekit.core.settings import Count, Positive, Readout, Share
from hidekit.data.stream import Task
from hidekit.methods.base import Config, pack, seeded, unpack
from hidekit.methods.heads import discriminant
from hidekit.methods.hide.prompts import ROUTERS, Scorer, TaskPrompts, with_module
from hidekit.methods.hide.tap import tap
from hidekit.methods.hide.tii import tii
from hidekit.methods.layers import Layers
from hidekit.methods.presets import Situation
from hidekit.methods.statistics import ClassStatistics, Mixtures, summarise

HEADS = {"trained": "", "per-task": "+per-task head", "tap": "+TAP", "lda": "+closed-form head"}


class HiDe(TaskPrompts):
    """For each task: train a prompt (WTP), model its classes, refit router (TII) and head (TAP).

    A subclass may override `regulariser`, `router` and `head`. The last two reuse stored prompts.
    """

    name, title, colour = "hide", "HiDe-Prompt", "#0072B2"
    recipes: ClassVar[tuple[str, ...]] = ("standard", "released", "fast")
    shapes_model = ("statistics",)
    usual_router = "tii"

    @dataclass
    class Settings(TaskPrompts.Settings):
        statistics: Readout[Literal["covariance", "variance", "centroids"]] = "covariance"
        tii_head: Readout[Literal["tasks", "classes", "mlp"]] = "classes"
        align_steps: Readout[Count] = 3600
        align_samples: Readout[Annotated[int, Field(gt=0, le=10_000)]] = 1
        align_lr: Readout[Positive] = 0.005
        shrinkage: Readout[Share] = 0.1

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.released:
                self.statistics, self.tii_head = "centroids", "mlp"
            elif case.scale == "laptop":
                self.align_steps, self.align_samples, self.align_lr = 60, 8, 0.4
            elif not case.published:
                self.align_steps, self.align_samples, self.align_lr = 600, 8, 0.1
            if case.recipe == "fast":
                self.epochs = max(1, self.epochs // 4)
                # Only a head that is fitted to whole images afterwards may train on parts of them.
                if self.head in ("tap", "lda"):
                    self.keep_patches = 0.5
                if case.published:
                    self.lr, self.schedule = 0.03, "cosine"

    def router(self, classes: Mixtures) -> Scorer:
        """TII (Eq. 11): from uninstructed features to a score for each task or each class."""
        return tii(classes, self.config, self.task_sizes)

    def head(self, classes: Mixtures) -> Scorer:
        """TAP (Eq. 12): from instructed features to a score for each class."""
        return tap(classes, self.config, len(self.task_sizes))

    def remember(self, task: Task) -> None:
        """Replace the task's images by each class's uninstructed and instructed statistics."""
        config = self.config
        features = {
            "instructed": self.bank.instructed(task.images, [self.prompts[task.index]]),
            "uninstructed": self.bank.uninstructed(task.images),
        }
        for kind, rows in features.items():
            each = [summarise(c, config.statistics, config.seed) for c in task.by_class(rows)]
            self.kept |= pack(f"{kind}.{task.index}", each)

    def _fit(self, part: str) -> Scorer | None:
        if (choice := getattr(self.config, part)) not in ("tii", "tap", "lda"):
            return super()._fit(part)
        tasks = len(self.learned)
        kind = "uninstructed" if part == "router" else "instructed"
        each = (unpack(self.kept, f"{kind}.{t}", ClassStatistics) for t in range(tasks))
        classes = Mixtures([c for task in each for c in task], self.bank.device, self.task_sizes)
        if choice == "lda":
            return Layers([discriminant(classes.means, classes.within(), self.config.shrinkage)])
        with seeded(self, part, tasks):
            scorer = getattr(self, part)(classes)
        if not callable(scorer):
            raise HidekitError(f"{type(self).__name__}.{part} must return a function of features.")
        return scorer

    @classmethod
    def variant_title(cls, config: Config) -> str:
        """The parts that are on, as in the paper's Table 3."""
        router = cls.usual_router if config.scenario == "task" else config.router
        name = "Naive" if config.ensemble == "none" else "WTP"
        name += ROUTERS[router] + HEADS[config.head]
        if config.cr_weight:
            name += "+CR"
        return with_module(HiDe.title if name == "WTP+TII+TAP+CR" else name, config)


class Naive(HiDe):
    """Table 3's first row: the same, with the ensemble, CR, TII and TAP preset to off."""

    name, title, colour = "naive", "Naive", "#D55E00"
    recipes = ("standard", "released")
    usual_router = "keys"

    @dataclass
    class Settings(HiDe.Settings):
        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.switch_parts_off(case)
