"""APG: a generator turns the class token of a middle block into prompts for the blocks above.

Phase A trains on a task's images while recalling earlier classes from the knowledge pool. Phase B
then trains on the pool alone, which by now has the new classes too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from hidekit.core import progress
from hidekit.core.errors import HidekitError
from hidekit.core.hardware import send
from hidekit.core.settings import Count, CountOrZero, Weight
from hidekit.core.tensors import State
from hidekit.data.images import Image
from hidekit.data.stream import Task
from hidekit.methods.apg import network as parts
from hidekit.methods.apg.distortion import distort
from hidekit.methods.apg.knowledge import Knowledge, memorise
from hidekit.methods.apg.losses import Seen, losses
from hidekit.methods.base import Config, without
from hidekit.methods.finetune import (
    PASSES,
    FromScratch,
    WholeNetwork,
    first_stage,
    from_scratch,
)
from hidekit.methods.optimiser import Optimiser, Terms
from hidekit.methods.presets import Situation
from hidekit.methods.trainer import Batch, is_plain, warm_cosine

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

LOSSES = {"cls": "L_cls", "conc": "L_conC", "cona": "L_conA", "attn": "L_attn", "tri": "L_tri"}
STAGES_KEPT = 4  # The generators of so many last stages are kept, for the supplement's Fig. A3.
_HEAD = ("proxies", "proxy_bias")
_UPPER_LR = 1e-3
_MOST_BYTES = 2**31  # Of the lower blocks' output, held on the device.


def possible_losses(config: Config) -> list[str]:
    """Without a generator, only the head's."""
    return list(LOSSES) if config.generated_prompts else ["cls", "conc"]


def loss_weights(config: Config) -> dict[str, float]:
    """Of the losses that are on."""
    return {name: w for name in possible_losses(config) if (w := getattr(config, f"{name}_weight"))}


class APG(WholeNetwork):
    name, title, colour = "apg", "APG", "#117733"
    common_defaults = {"normalise": "native"}

    @dataclass
    class Settings(FromScratch):
        _unread = ("clip",)
        generator_block: Count = 6
        generated_prompts: Annotated[int, Field(ge=0, le=64)] = 1
        cls_weight: Weight = 1.0
        conc_weight: Weight = 1.0
        cona_weight: Weight = 1.0
        attn_weight: Weight = 1.0
        tri_weight: Weight = 1.0
        distort: bool = True
        knowledge_epochs: Count = 20
        knowledge_growth: CountOrZero = 5
        knowledge_draws: Count = 2000
        knowledge_batch: Annotated[int, Field(gt=0, le=16_384)] = 512

        def set_defaults(self, case: Situation) -> None:
            super().set_defaults(case)
            self.schedule = "warm-cosine"
            if case.published:  # The released configurations.
                if case.data == "imagenet100":
                    self.knowledge_draws = 5200
                elif case.data != "cifar100":
                    self.knowledge_draws, self.knowledge_growth = 600, 10
                if case.scratch:
                    self.generator_block = 4 if case.backbone == "scratch-small" else 10
                else:
                    self.epochs, self.tri_weight = 100, 0
                    self.set_apg_batch(192)
                if case.released:
                    self.crop_area, self.brightness = 0.08, 0
                return

            # Without augmentation, the blocks below the generator see each image once.
            self.crop, self.flip, self.distort = 1, False, False
            self.knowledge_epochs, self.knowledge_growth = 10, 0
            self.knowledge_draws, self.knowledge_batch = 16, 128
            self.lr = 0.0003 if case.tuned and case.backbone == "dinov2-small" else 0.001
            if case.scratch:
                self.generator_block = 4
                if case.scale == "laptop":
                    self.head_lr, self.knowledge_draws = 0.01, 1000

    @cached_property
    def backbone(self) -> "Backbone":
        vit = (
            self.network.requires_grad_(False) if from_scratch(self.config) else self.bank.backbone
        )
        if self.config.generator_block >= vit.depth or vit.width % parts.HEADS:
            raise HidekitError(
                f"APG needs generator_block={self.config.generator_block} below the backbone's "
                f"{vit.depth} blocks, and a width that {parts.HEADS} divides."
            )
        return vit

    def learn(self, task: Task) -> None:
        random = self.training_log.generator(self.config.seed, "apg", task.index)
        anew = from_scratch(self.config) and task.index == 0
        upper = self._first_stage(task, random) if anew else []
        self._grow(task, random)
        self._phase_a(task, upper, random)
        if anew:
            self.backbone.requires_grad_(False)
            self.keep_network()
        self._memorise(task)
        if self._phase_b(task, random):
            self._memorise(task)
        for image in task.images:
            self.bank.memory.pop(image.key, None)
        forgotten = f"stage{task.index - STAGES_KEPT}."
        self.kept = {k: v for k, v in self.kept.items() if not k.startswith(forgotten)}

    def features(self, images: Sequence[Image]) -> Tensor:
        return self._pass(images)[1]

    def score(self, features: Tensor) -> Tensor:
        return parts.proxy_logits(self.kept, features.double()).float()

    def generated(self, images: Sequence[Image], stage: int) -> Tensor:
        """The prompts that the generator gave after task `stage`: [N, n, width]."""
        start = f"stage{stage}."
        then = {k.removeprefix(start): v for k, v in self.kept.items() if k.startswith(start)}
        return parts.generate(self.kept | then, self._pass(images)[0]).prompts

    def _first_stage(self, task: Task, random: torch.Generator) -> list[Tensor]:
        """Train the whole ViT. Its upper blocks then start afresh, and are returned to train."""
        config, vit = first_stage(self.config), self.backbone.requires_grad_()
        upper = vit.vit.blocks[config.generator_block :]
        untrained = {name: tensor.clone() for name, tensor in upper.state_dict().items()}
        head = self._trainable(parts.new_head(len(task.classes), vit.width, random))

        def loss(batch: Batch) -> Terms:
            pixels, _, targets = self._view(batch, task, random)
            logits = parts.proxy_logits(head, vit(pixels, tokens=batch.tokens))
            return {"L_cls": F.cross_entropy(logits, targets)}

        def schedule(config: Config, step: int, steps: int) -> float:
            return warm_cosine(step / (config.epochs * steps), 10 / 450, 0.001, 0.05)

        optimiser = self._optimiser([([*vit.parameters(), *head.values()], config.lr)])
        self.minimise(
            task, loss, optimiser, config=config, phase="the ViT", schedule=schedule, passes=PASSES
        )
        vit.requires_grad_(False)
        upper.load_state_dict(untrained)
        return list(upper.requires_grad_().parameters())

    def _grow(self, task: Task, random: torch.Generator) -> None:
        classes, width, first = len(task.classes), self.backbone.width, task.index == 0
        for name, rows in parts.new_head(classes, width, random).items():
            self.append(name, rows)
        if self.config.generated_prompts:
            self.kept |= {f"stage{task.index - 1}.{k}": v for k, v in self._generator().items()}
            self.append("candidates", parts.new_candidates(classes, width, first, random))
            if first:
                self.kept |= parts.new_generator(width, self.config.generated_prompts, random)

    def _phase_a(self, task: Task, upper: list[Tensor], random: torch.Generator) -> None:
        config, vit, block = self.config, self.backbone, self.config.generator_block
        trained, optimiser = self._start(task, upper)
        pool = Knowledge(self.kept, config.knowledge_batch, vit.device) if task.index else None
        lower = None
        if is_plain(config) and not config.distort:
            lower = self._all_lower(task.images)
        dropout = self.training_log.generator(config.seed, "apg", task.index, device=vit.device)

        def loss(batch: Batch) -> Terms:
            pixels, labels, targets = self._view(batch, task, random)
            x = vit.stem(pixels, block) if lower is None else lower[batch.rows]

            def finish(prompts: Tensor | None) -> Tensor:
                return vit.finish(x, block, inputs=prompts, tokens=batch.tokens)

            seen, joined = Seen(x[:, 0], labels, targets, finish), self._joined(trained)
            recalled = pool.draw(random) if pool else None
            return self._weighted(losses(joined, loss_weights(config), seen, recalled, dropout))

        if pool or loss_weights(config).keys() - {"conc", "cona"}:
            self.minimise(task, loss, optimiser, phase="phase A", passes=1.1)
            self._keep(trained)

    def _phase_b(self, task: Task, random: torch.Generator) -> bool:
        """Whether it changed the generator. After the first task it trains only the head."""
        config, log = self.config, self.training_log
        wanted = loss_weights(config).keys() & ({"conc", "cona"} if task.index else {"conc"})
        trained, optimiser = self._start(task, [])
        pool = Knowledge(self.kept, config.knowledge_batch, self.bank.device)
        epochs = config.knowledge_epochs + config.knowledge_growth * task.index
        steps = math.ceil(epochs * config.knowledge_draws / pool.per_class) if wanted else 0
        for epoch, some in enumerate(torch.arange(steps).chunk(epochs) if steps else (), 1):
            terms = []
            for step in some.tolist():
                found = losses(self._joined(trained), wanted, None, pool.draw(random))
                rate = warm_cosine(step / steps, min(5 / epochs, 0.25), 0.01, 0.1)
                terms.append(optimiser.step([self._weighted(found)], rate))
                progress.advance(log.stage("phase B"), 0)
            log.end_epoch("phase B", epoch, terms, optimiser)
        self._keep(trained)
        return "cona" in wanted

    def _start(self, task: Task, upper: list[Tensor]) -> tuple[State, Optimiser]:
        """Copies of what a phase trains: the head, the generator and the task's own candidates."""
        head, rest = self._trainable({name: self.kept[name] for name in _HEAD}), self._generator()
        if rest:
            self._old = send(rest["candidates"][: task.classes.start], self.bank.device)
            rest["candidates"] = rest["candidates"][task.classes.start :]
        rest = self._trainable(rest)
        groups = [([*head.values()], self.config.head_lr), ([*rest.values()], self.config.lr)]
        return head | rest, self._optimiser([*groups, (upper, _UPPER_LR)])

    def _joined(self, trained: State) -> State:
        if "candidates" not in trained:
            return trained
        return trained | {"candidates": torch.cat([self._old, trained["candidates"]])}

    def _keep(self, trained: State) -> None:
        self.kept |= {name: t.detach().cpu() for name, t in self._joined(trained).items()}

    def _generator(self) -> State:
        names = parts.GENERATOR, "candidates"
        return {name: tensor for name, tensor in self.kept.items() if name.startswith(names)}

    def _trainable(self, state: State) -> State:
        return {k: v.to(self.bank.device, copy=True).requires_grad_() for k, v in state.items()}

    def _optimiser(self, groups: list[tuple[list[Tensor], float]]) -> Optimiser:
        return Optimiser([g for g in groups if g[0]], self.bank.precision, "adamw", fused=True)

    def _weighted(self, terms: Terms) -> Terms:
        return {LOSSES[k]: getattr(self.config, f"{k}_weight") * v for k, v in terms.items()}

    def _view(self, batch: Batch, task: Task, random: torch.Generator) -> tuple[Tensor, ...]:
        """The pixels to train on, their labels among all seen classes, and their targets."""
        labels = batch.labels + task.classes.start
        if not self.config.distort:
            return batch.pixels, labels, labels
        pixels, targets = distort(batch.pixels, labels, task.classes.stop, random)
        return pixels, labels, targets

    def _memorise(self, task: Task) -> None:
        queries, features = self._pass(task.images)
        generator = self._generator()
        prompts = (
            parts.generate(generator, queries).prompts if generator else queries[:, None][:, :0]
        )
        self.kept |= memorise(self.kept, task, queries, features, prompts)

    def _pass(self, images: Sequence[Image]) -> tuple[Tensor, ...]:
        """Each image's query and feature."""
        vit, block = self.backbone, self.config.generator_block
        generator = {name: send(tensor, vit.device) for name, tensor in self._generator().items()}

        def forward(pixels: Tensor, rows: Tensor) -> Tensor:
            x = self._lower(images, pixels, rows)
            prompts = parts.generate(generator, x[:, 0]).prompts if generator else None
            return torch.stack([x[:, 0], vit.finish(x, block, inputs=prompts)], dim=1)

        return self.bank.passing(images, forward, torch.arange(len(images))).unbind(1)

    def _all_lower(self, images: Sequence[Image]) -> Tensor:
        """They stay on the device."""
        batches = []

        def forward(pixels: Tensor, rows: Tensor) -> Tensor:
            batches.append(self._lower(images, pixels, rows))
            return batches[-1][:, 0]

        self.bank.passing(images, forward, torch.arange(len(images)))
        return torch.cat(batches)[: len(images)]

    def _lower(self, images: Sequence[Image], pixels: Tensor, rows: Tensor) -> Tensor:
        """The frozen lower blocks' output. It is remembered while there is room."""
        memory = self.bank.memory
        keys = [images[row].key for row in rows.tolist()] if self.bank.folder else []
        if keys and all(key in memory for key in keys):
            return torch.stack([memory[key] for key in keys])
        tokens = self.backbone.stem(pixels, self.config.generator_block)
        if len(memory) * tokens[0].nbytes < _MOST_BYTES:
            memory |= zip(keys, tokens, strict=False)
        return tokens

    @classmethod
    def check_settings(cls, config: Config) -> None:
        super().check_settings(config)
        if not loss_weights(config):
            raise HidekitError("Every loss of APG is switched off, so nothing would be learned.")

    @classmethod
    def training_name(cls, config: Config, named: dict[str, Any]) -> dict[str, Any]:
        rest = without(super().training_name(config, named), *(f"{k}_weight" for k in LOSSES))
        return rest | {"losses": loss_weights(config)}

    @classmethod
    def variant_title(cls, config: Config) -> str:
        off = [] if config.generated_prompts else ["generator"]
        off += [LOSSES[k] for k in possible_losses(config) if k not in loss_weights(config)]
        return f"APG without {', '.join(off)}" if off else cls.title
