"""A prompt for each task, a router that picks one for an image, and a head on the result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit.backbone.modules import TITLES
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import generator, send
from hidekit.core.settings import Positive, Readout, Weight
from hidekit.data.images import Image
from hidekit.data.stream import Task, class_tasks
from hidekit.methods.base import Config, Prediction, pack, unpack, without
from hidekit.methods.hide.tii import learn_key
from hidekit.methods.hide.wtp import Learned, WithinTask, cr_code, cr_paper
from hidekit.methods.layers import Layers, Linear
from hidekit.methods.optimiser import Terms
from hidekit.methods.presets import Situation, Values
from hidekit.methods.statistics import summarise

Scorer = Callable[[Tensor], Any]
ROUTERS = {"keys": "", "tii": "+TII", "lda": "+closed-form router", "true": "+true task"}
_UNREAD_BY_MODULE = {
    "prefix": ("module", "rank"),
    "input": ("prompt_blocks", "prefix", "rank"),
    "lora": ("prompt_length", "prefix", "prompt_scale"),
    "adapter": ("prompt_length", "prefix", "prompt_scale"),
    "film": ("prompt_length", "prefix", "prompt_scale", "rank"),
}


class TaskPrompts(WithinTask):
    """What HiDe-Prompt and the S-Prompts share. This class itself routes by learned keys."""

    @dataclass
    class Settings(WithinTask.Settings):
        cr_weight: Weight = 0.1
        cr_form: Literal["paper", "code", "centroids"] = "code"
        cr_temperature: Positive = 0.8
        router: Readout[Literal["keys", "tii", "lda", "true"]] = "tii"
        head: Readout[Literal["trained", "per-task", "tap", "lda"]] = "tap"

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            if case.scenario == "task":
                self.router = "true"
            if case.published:
                if case.data in ("imagenet-r", "cub200"):
                    self.prompt_length = 20
            elif self.module != "prefix":
                self.lr = {"input": 0.1, "lora": 0.003, "adapter": 0.003, "film": 0.01}[self.module]
            elif case.tuned and case.backbone in ("dinov2-small", "sup-21k", "dino-1k"):
                self.lr = 0.09
            if case.released:
                self.set_released(case)

        def set_released(self, case: Situation) -> None:
            """The scripts of thu-ml/HiDe-Prompt. CR sees one GPU's images, as one part here."""
            self.epochs, self.batch_size, self.accumulate = 20, 8 * 24, 8
            rate = 0.03 * 24 / 256
            self.lr, self.head_lr, self.cr_form = rate, rate / 10, "centroids"
            if case.data == "cifar100":
                self.schedule, self.decay_at = "step", 1
                if case.supervised:
                    self.epochs, self.decay_at, self.alpha = 50, 0.6, 0.01
            elif case.data == "imagenet-r":
                self.epochs, self.alpha, self.cr_weight = 50, 0.01, 0.5
                if case.supervised:
                    self.epochs, self.schedule = 150, "cosine"
            elif case.data == "cub200":
                self.epochs, self.schedule, self.decay_at = 50, "step", 0.6
                self.head_lr, self.alpha, self.cr_weight = rate, 0.01, 0.01
            elif case.data == "five-datasets":
                self.batch_size, self.accumulate, self.clip = 4 * 32, 4, 2
                self.lr, self.head_lr, self.prompt_length, self.alpha = 0.00375, 0.000375, 40, 0.01

        def switch_parts_off(self, case: Situation) -> None:
            """No ensemble, CR, TII or TAP."""
            self.ensemble, self.cr_weight, self.head = "none", 0, "trained"
            if case.scenario != "task":
                self.router = "keys"

    def learn(self, task: Task) -> None:
        self.learned.append(self.reuse(task) or self._with_key_and_means(task, self.wtp(task)))
        self.kept |= pack("learned", self.learned)
        self.remember(task)
        self.kept = {k: v for k, v in self.kept.items() if not k.startswith(("router.", "head."))}
        for part in ("router", "head"):
            # A user's function cannot be kept, and is fitted when it is used.
            if getattr(type(self), part, None) is getattr(self.shipped_base(), part, None):
                self.kept |= pack(part, cast(Layers, self.fitted(part) or []))

    def remember(self, task: Task) -> None:
        """Keep whatever the router and the head need of the task's images."""

    def regulariser(self, features: Tensor, labels: Tensor) -> Tensor:
        """Contrastive regularisation (CR, Eq. 9) of a batch's instructed `features` [B, width]."""
        cr = cr_paper if self.config.cr_form == "paper" else cr_code
        return cr(features, self.old_means, self.config.cr_temperature)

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
        """Earlier classes' instructed means or centroids, on the device: [rows, width]."""
        means = [torch.zeros(0, self.backbone.width), *(task.means for task in self.learned)]
        return send(torch.cat(means), self.bank.device)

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
        return Layers([Linear(torch.cat(weights), torch.cat(biases))])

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
        if self.config.cr_form == "centroids":
            each = [summarise(rows, "centroids", self.config.seed).centres for rows in groups]
            return learned._replace(means=torch.cat(each))
        return learned._replace(means=torch.stack([rows.mean(0) for rows in groups]))

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if config.scenario == "task" and config.router != "true":
            raise HidekitError(
                "With scenario=task each image's task is given; leave router at true."
            )

    @classmethod
    def needs_two_classes(cls, config: Config) -> bool:
        return config.head == "trained"

    @classmethod
    def training_name(cls, config: Config, named: Values) -> Values:
        """Without the method, since all of these train alike."""
        unread = ["method", *_UNREAD_BY_MODULE[config.module]]
        if config.ensemble == "none":
            unread.append("alpha")
        if not config.cr_weight:
            unread += ["cr_form", "cr_temperature"]
        return without(super().training_name(config, named), *unread)

    @classmethod
    def passes_per_image(cls, config: Config) -> tuple[float, float]:
        """Routing changes as tasks arrive, so a test image meets more than one prompt."""
        return super().passes_per_image(config)[0] + 1, 2 + 0.6 * config.interim_share


def with_module(title: str, config: Config) -> str:
    return title if config.module == "prefix" else f"{title} ({TITLES[config.module]})"
