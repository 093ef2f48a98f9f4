"""HiDe-Prompt's steps joined, as in the paper's Algorithm 1. `hidekit.HiDe` is this class."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.backbone.modules import TITLES
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import generator, send
from hidekit.core.settings import Count, Positive, Share, UpTo, Weight
from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods import trainer
from hidekit.methods.base import Config, Load, Prediction, pack, seeded, unpack, without
from hidekit.methods.heads import Layers, Linear, discriminant
from hidekit.methods.hide.statistics import ClassStatistics, Mixtures, summarise
from hidekit.methods.hide.tap import tap
from hidekit.methods.hide.tii import learn_key, tii
from hidekit.methods.hide.wtp import Learned, WithinTask, cr_code, cr_paper
from hidekit.methods.optimiser import Terms

Scorer = Callable[[Tensor], Any]
ROUTERS = {"keys": "", "tii": "+TII", "lda": "+closed-form router", "true": "+true task"}
HEADS = {"trained": "", "per-task": "+per-task head", "tap": "+TAP", "lda": "+closed-form head"}
_SHAPED_BY = {
    "prefix": ("prompt_length", "prompt_blocks", "prefix", "prompt_scale"),
    "input": ("module", "prompt_length", "prompt_scale"),
    "lora": ("module", "prompt_blocks", "rank"),
    "adapter": ("module", "prompt_blocks", "rank"),
    "film": ("module", "prompt_blocks"),
}
_RATE = 0.03 * 24 / 256


class HiDe(WithinTask):
    """For each task: train a prompt (WTP), model its classes, refit router (TII) and head (TAP).

    A subclass may override `regulariser`, `router` and `head`. The last two reuse stored prompts.
    """

    name, title, colour = "hide", "HiDe-Prompt", "#0072B2"
    capabilities: ClassVar[tuple[str, ...]] = ("task prompts", "ablations", "fast")
    readout_hooks = ("router", "head", "score", "task_logits")
    usual_router = "tii"

    class Settings:
        cr_weight: Weight = 0.1
        cr_form: Literal["paper", "code"] = "code"
        cr_temperature: Positive = 0.8

    class ReadoutSettings:
        router: Literal["keys", "tii", "lda", "true"] = "tii"
        head: Literal["trained", "per-task", "tap", "lda"] = "tap"
        statistics: Literal["covariance", "variance", "centroids"] = "covariance"
        tii_head: Literal["tasks", "classes", "mlp"] = "classes"
        align_steps: Count = 3600
        align_samples: Annotated[int, UpTo(10_000)] = 1
        align_lr: Positive = 0.005
        shrinkage: Share = 0.1

    recipes = {
        "small": {"align_steps": 60, "align_samples": 8, "align_lr": 0.4},
        "small scale=demo|overnight": {"align_steps": 600, "align_lr": 0.1},
        "tuned backbone=dinov2-small|sup-21k module=prefix": {"lr": 0.09},
        "small module=input": {"lr": 0.1},
        "small module=lora|adapter": {"lr": 0.003},
        "small module=film": {"lr": 0.01},
        "published data=imagenet-r|cub200": {"prompt_length": 20},
        # The scripts of thu-ml/HiDe-Prompt. CR sees one GPU's images, so a batch comes in parts.
        "recipe=released": {"batch_size": 8 * 24, "accumulate": 8, "lr": _RATE}
        | {"head_lr": _RATE / 10, "epochs": 20, "statistics": "centroids", "tii_head": "mlp"},
        "recipe=released data=cifar100": {"schedule": "step", "decay_at": 1},
        "recipe=released data=cifar100 supervised": {"epochs": 50, "decay_at": 0.6, "alpha": 0.01},
        "recipe=released data=imagenet-r": {"epochs": 50, "alpha": 0.01, "cr_weight": 0.5},
        "recipe=released data=imagenet-r supervised": {"epochs": 150, "schedule": "cosine"},
        "recipe=released data=cub200": {"epochs": 50, "schedule": "step", "decay_at": 0.6}
        | {"head_lr": _RATE, "alpha": 0.01, "cr_weight": 0.01},
        "recipe=released data=five-datasets": {"batch_size": 4 * 32, "accumulate": 4, "clip": 2}
        | {"lr": 0.00375, "head_lr": 0.000375, "prompt_length": 40, "alpha": 0.01},
        "recipe=fast": {"epochs": lambda so_far: max(1, so_far["epochs"] // 4)},
        # Only a head that is fitted to whole images afterwards may train on parts of them.
        "recipe=fast head=tap|lda": {"keep_patches": 0.5},
        "recipe=fast published": {"lr": 0.03, "schedule": "cosine"},
        "scenario=task": {"router": "true"},
    }

    def learn(self, task: Task) -> None:
        self.learned.append(self.reuse(task) or self._with_key_and_means(task, self.wtp(task)))
        self.kept |= pack("learned", self.learned)
        self.remember(task)
        self.kept = {k: v for k, v in self.kept.items() if not k.startswith(("router.", "head."))}
        for part in ("router", "head"):  # A user's function cannot be kept, and is fitted on use.
            if getattr(type(self), part) is getattr(HiDe, part):
                self.kept |= pack(part, cast(Layers, self.fitted(part) or []))

    def regulariser(self, features: Tensor, labels: Tensor) -> Tensor:
        """Contrastive regularisation (CR, Eq. 9) of a batch's instructed `features` [B, width]."""
        cr = cr_paper if self.config.cr_form == "paper" else cr_code
        return cr(features, self.old_means, self.config.cr_temperature)

    def router(self, classes: Mixtures) -> Scorer:
        """TII (Eq. 11): from uninstructed features to a score for each task or each class."""
        return tii(classes, self.config, self.task_sizes)

    def head(self, classes: Mixtures) -> Scorer:
        """TAP (Eq. 12): from instructed features to a score for each class."""
        return tap(classes, self.config, len(self.task_sizes))

    def prediction(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Prediction:
        """i = argmax ω(f(x)), then ψ(f(x; p_i)) over all seen classes."""
        tasks = self.route(images, true_tasks)
        features = self.features_in_tasks(images, tasks)
        return Prediction(self.class_logits(features, tasks), tasks, features)

    def features(self, images: Sequence[Image]) -> Tensor:
        return self.features_in_tasks(images, self.route(images))

    def score(self, features: Tensor) -> Tensor:
        return self._apply("head", features)

    def route(self, images: Sequence[Image], true_tasks: Tensor | None = None) -> Tensor:
        if self.config.router != "true":
            return self.task_logits(self.bank.uninstructed(images)).argmax(1)
        if true_tasks is None:
            raise HidekitError(
                "router=true is told each image's task, so it cannot label new images; "
                "choose from: keys, tii, lda."
            )
        return true_tasks

    def task_logits(self, uninstructed: Tensor) -> Tensor:
        """[N, tasks]. Keys score by cosine; a router over classes scores a task by its best one."""
        if self.config.router == "keys":
            uninstructed = F.normalize(uninstructed, dim=1)
        sizes, scores = self.task_sizes, self._apply("router", uninstructed)
        logits = self.checked("router", scores, len(uninstructed), len(sizes), sum(sizes))
        if logits.shape[1] == len(sizes):
            return logits
        return torch.stack([part.amax(1) for part in logits.split(sizes, dim=1)], dim=1)

    def class_logits(self, instructed: Tensor, tasks: Tensor) -> Tensor:
        """[N, classes], from features under the prompts of `tasks` [N]."""
        logits = self.checked("head", self.score(instructed), len(tasks), sum(self.task_sizes))
        others = class_tasks(self.task_sizes) != tasks[:, None]
        return logits.masked_fill(others, -torch.inf) if self.config.head == "per-task" else logits

    def regularisation(self, features: Tensor, labels: Tensor) -> Terms:
        weight = self.config.cr_weight
        return {"regulariser": weight * self.regulariser(features, labels)} if weight else {}

    @cached_property
    def old_means(self) -> Tensor:
        """Earlier classes' instructed means, on the device: [classes, width]."""
        means = [torch.zeros(0, self.backbone.width), *(task.means for task in self.learned)]
        return send(torch.cat(means), self.bank.device)

    def remember(self, task: Task) -> None:
        """Replace the task's images by each class's uninstructed and instructed statistics."""
        own = self.bank.instructed(task.images, [self.prompts[task.index]])
        for kind, rows in (
            ("uninstructed", self.bank.uninstructed(task.images)),
            ("instructed", own),
        ):
            each = [
                summarise(c, self.config.statistics, self.config.seed) for c in task.by_class(rows)
            ]
            self.kept |= pack(f"{kind}.{task.index}", each)

    @cached_property
    def scorers(self) -> dict[str, Scorer | None]:
        return {}

    def fitted(self, part: str) -> Scorer | None:
        """The `router` or the `head` after the last task. Neither depends on earlier ones."""
        if part not in self.scorers:
            self.scorers[part] = Layers(unpack(self.kept, part, Linear)) or self._fit(part)
        return self.scorers[part]

    def _fit(self, part: str) -> Scorer | None:
        _, _, weights, biases, keys, _ = zip(*self.learned, strict=True)
        if (choice := getattr(self.config, part)) == "true":
            return None
        if choice == "keys":
            return Layers([Linear(torch.stack(keys), torch.zeros(len(keys)))])
        if choice in ("trained", "per-task"):
            return Layers([Linear(torch.cat(weights), torch.cat(biases))])
        kind = "uninstructed" if part == "router" else "instructed"
        each = (unpack(self.kept, f"{kind}.{t}", ClassStatistics) for t in range(len(keys)))
        classes = Mixtures([c for task in each for c in task], self.bank.device, self.task_sizes)
        if choice == "lda":
            return Layers([discriminant(classes.means, classes.within(), self.config.shrinkage)])
        with seeded(self, part, len(keys)), torch.enable_grad():
            scorer = getattr(self, part)(classes)
        if not callable(scorer):
            raise HidekitError(f"{type(self).__name__}.{part} must return a function of features.")
        return scorer

    def _apply(self, part: str, features: Tensor) -> Any:
        """A user's function receives features where the statistics are."""
        scorer: Any = self.fitted(part)
        return scorer(features if isinstance(scorer, Layers) else send(features, self.bank.device))

    def _with_key_and_means(self, task: Task, learned: Learned) -> Learned:
        random = generator(self.config.seed, "key", task.index)
        learned = learned._replace(key=learn_key(self.bank.uninstructed(task.images), random))
        if not self.config.cr_weight:
            return learned
        groups = task.by_class(self.bank.instructed(task.images, [learned.prompt]))
        return learned._replace(means=torch.stack([rows.mean(0) for rows in groups]))

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.scenario == "task" and config.router != "true":
            raise HidekitError(
                "With scenario=task each image's task is given; leave router at true."
            )

    @classmethod
    def training_name(cls, config: Config, named: dict[str, Any]) -> dict[str, Any]:
        """Without the method, since the naive one and the S-Prompts train just like this."""
        idle = {key for keys in _SHAPED_BY.values() for key in keys} - {*_SHAPED_BY[config.module]}
        idle |= {"alpha"} if config.ensemble == "none" else set()
        idle |= set() if config.cr_weight else {"cr_form", "cr_temperature"}
        return without(super().training_name(config, named), "method", *idle)

    @classmethod
    def cost_in_passes(cls, config: Config, load: Load) -> float:
        """Routing changes as tasks arrive, so a test image meets more than one prompt."""
        tested = load.test * (1 + 0.6 * config.interim_share)
        return load.unbanked + load.train * (trainer.passes_in_training(config) + 1) + tested

    @classmethod
    def variant_title(cls, config: Config) -> str:
        """The parts that are on, as in the paper's Table 3."""
        router = cls.usual_router if config.scenario == "task" else config.router
        name = "Naive" if config.ensemble == "none" else "WTP"
        name += ROUTERS[router] + HEADS[config.head] + "+CR" * (config.cr_weight > 0)
        name = HiDe.title if name == "WTP+TII+TAP+CR" else name
        return name + f" ({TITLES[config.module]})" * (config.module != "prefix")


class Naive(HiDe):
    """Table 3's first row: the same, with the ensemble, CR, TII and TAP preset to off."""

    name, title, colour = "naive", "Naive", "#D55E00"
    capabilities: ClassVar[tuple[str, ...]] = ("task prompts", "ablations")
    usual_router = "keys"
    recipes = {
        "": {"ensemble": "none", "cr_weight": 0, "router": "keys", "head": "trained"},
        "scenario=task": {"router": "true"},
    }
