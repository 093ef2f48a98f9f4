"""APG: a generator turns the class token of a middle block into prompts for the blocks above.

Phase A trains on a task's images while recalling earlier classes from the knowledge pool. Phase B
then trains on the pool alone, which by now has the new classes too.
"""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from hidekit import progress
from hidekit.bank import Bank
from hidekit.config import Config
from hidekit.data.images import Image, stack
from hidekit.data.stream import Task
from hidekit.errors import HidekitError
from hidekit.hardware import generator, on_device
from hidekit.methods import trainer
from hidekit.methods.apg import network as parts
from hidekit.methods.apg.distortion import distort
from hidekit.methods.apg.knowledge import Knowledge, memorise
from hidekit.methods.apg.losses import Seen, losses
from hidekit.methods.base import State
from hidekit.methods.finetune import WholeNetwork
from hidekit.methods.trainer import Batch, Optimiser, warm_cosine

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

STAGES_KEPT = 4  # The generators of so many last stages are kept, for the supplement's Fig. A3.
_HEAD = ("proxies", "proxy_bias")
_UPPER_LR = 1e-3
_MOST_BYTES = 2**31  # Of the lower blocks' output, held in memory.


class APG(WholeNetwork):
    def __init__(self, config: Config, bank: Bank) -> None:
        super().__init__(config, bank)
        self._lower: dict[bytes, Tensor] = {}

    @cached_property
    def backbone(self) -> "Backbone":
        vit = self.network.requires_grad_(False) if self.config.from_scratch else self.bank.backbone
        if self.config.generator_block >= vit.depth or vit.width % parts.HEADS:
            raise HidekitError(
                f"APG needs generator_block={self.config.generator_block} below the backbone's "
                f"{vit.depth} blocks, and a width that {parts.HEADS} divides."
            )
        return vit

    def learn(self, task: Task) -> None:
        random = generator(self.config.seed, "apg", task.index)
        anew = self.config.from_scratch and task.index == 0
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
            self._lower.pop(image.key, None)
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
        queries = torch.cat([tokens[:, 0] for tokens in self._tokens(images)])
        return parts.generate(self.kept | then, queries).prompts

    def work(self, task: Task, test_images: Sequence[Image]) -> float:
        config, first = self.config, self.config.from_scratch and task.index == 0
        epochs = config.epochs + first * (config.first_epochs or 0)
        tested = len(test_images) * max(1, config.tasks - task.index)
        return len(task.images) * (trainer.step_cost(config) * epochs + 2) + tested

    def _first_stage(self, task: Task, random: torch.Generator) -> list[Tensor]:
        """Train the whole ViT. Its upper blocks then start afresh, and are returned to train."""
        config, vit = trainer.first_stage(self.config), self.backbone.requires_grad_()
        upper = vit.vit.blocks[config.generator_block :]
        untrained = {name: tensor.clone() for name, tensor in upper.state_dict().items()}
        head = self._trainable(parts.new_head(len(task.classes), vit.width, random))

        def loss(batch: Batch) -> Tensor:
            pixels, _, targets = self._view(batch, task, random)
            features = vit(pixels, tokens=batch.tokens)
            return F.cross_entropy(parts.proxy_logits(head, features), targets)

        def schedule(config: Config, step: int, steps: int) -> float:
            return warm_cosine(step / (config.epochs * steps), 10 / 450, 0.001, 0.05)

        optimiser = self._optimiser([([*vit.parameters(), *head.values()], config.lr)])
        trainer.train(task, loss, optimiser, config, vit, "the ViT", schedule)
        vit.requires_grad_(False)
        upper.load_state_dict(untrained)
        return list(upper.requires_grad_().parameters())

    def _grow(self, task: Task, random: torch.Generator) -> None:
        classes, width, first = len(task.classes), self.backbone.width, task.index == 0
        self.append("task_sizes", torch.tensor([classes]))
        for name, rows in parts.new_head(classes, width, random).items():
            self.append(name, rows)
        if self.config.generated_prompts:
            self.kept |= {f"stage{task.index - 1}.{k}": v for k, v in self._generator().items()}
            self.append("candidates", parts.new_candidates(classes, width, first, random))
            if first:
                self.kept |= parts.new_generator(width, self.config.generated_prompts, random)

    def _phase_a(self, task: Task, upper: list[Tensor], random: torch.Generator) -> None:
        config, vit, block = self.config, self.backbone, self.config.generator_block
        own, optimiser = self._start(task, upper)
        pool = Knowledge(self.kept, config.knowledge_batch, vit.device) if task.index else None
        unchanged = config.crop == 1 and not config.flip and not config.distort
        lower = torch.cat(list(self._tokens(task.images))).to(vit.device) if unchanged else None
        dropout = on_device(random, vit.device)

        def loss(batch: Batch) -> Tensor:
            pixels, labels, targets = self._view(batch, task, random)
            x = vit.stem(pixels, block) if lower is None else lower[batch.rows]

            def finish(prompts: Tensor | None) -> Tensor:
                return vit.finish(x, block, inputs=prompts, tokens=batch.tokens)

            seen, joined = Seen(x[:, 0], labels, targets, finish), self._joined(own, task)
            recalled = pool.draw(random) if pool else None
            return self._total(losses(joined, config.apg_losses, seen, recalled, dropout))

        if pool or config.apg_losses.keys() - {"conc", "cona"}:
            stage = f"phase A of task {task.index + 1}"
            trainer.train(task, loss, optimiser, config, vit, stage)
            self._keep(own, task)

    def _phase_b(self, task: Task, random: torch.Generator) -> bool:
        """Whether it changed the generator. After the first task it trains only the head."""
        config, stage = self.config, f"phase B of task {task.index + 1}"
        wanted = config.apg_losses.keys() & ({"conc", "cona"} if task.index else {"conc"})
        own, optimiser = self._start(task, [])
        pool = Knowledge(self.kept, config.knowledge_batch, self.bank.device)
        epochs = config.knowledge_epochs + config.knowledge_growth * task.index
        steps = math.ceil(epochs * config.knowledge_draws / pool.per_class) if wanted else 0
        for step in range(steps):
            total = self._total(losses(self._joined(own, task), wanted, None, pool.draw(random)))
            optimiser.step(total, warm_cosine(step / steps, min(5 / epochs, 0.25), 0.01, 0.1))
            progress.advance(stage, 0)
        trainer.check_finite(optimiser.parameters, stage)
        self._keep(own, task)
        return "cona" in wanted

    def _start(self, task: Task, upper: list[Tensor]) -> tuple[State, Optimiser]:
        """Copies of what a phase trains: the head, the generator and the task's own candidates."""
        head, rest = self._trainable({name: self.kept[name] for name in _HEAD}), self._generator()
        if rest:
            rest["candidates"] = rest["candidates"][task.classes.start :]
        rest = self._trainable(rest)
        groups = [([*head.values()], self.config.head_lr), ([*rest.values()], self.config.lr)]
        return head | rest, self._optimiser([*groups, (upper, _UPPER_LR)])

    def _joined(self, own: State, task: Task) -> State:
        if "candidates" not in own:
            return own
        old = self.kept["candidates"][: task.classes.start].to(self.bank.device, non_blocking=True)
        return own | {"candidates": torch.cat([old, own["candidates"]])}

    def _keep(self, own: State, task: Task) -> None:
        self.kept |= {name: t.detach().cpu() for name, t in self._joined(own, task).items()}

    def _generator(self) -> State:
        names = parts.GENERATOR, "candidates"
        return {name: tensor for name, tensor in self.kept.items() if name.startswith(names)}

    def _trainable(self, state: State) -> State:
        return {k: v.to(self.bank.device, copy=True).requires_grad_() for k, v in state.items()}

    def _optimiser(self, groups: list[tuple[list[Tensor], float]]) -> Optimiser:
        return Optimiser([g for g in groups if g[0]], self.bank.precision, "adamw", fused=True)

    def _total(self, terms: dict[str, Tensor]) -> Tensor:
        return torch.stack([self.config.apg_losses[name] * terms[name] for name in terms]).sum()

    def _view(self, batch: Batch, task: Task, random: torch.Generator) -> tuple[Tensor, ...]:
        """The pixels to train on, their labels among all seen classes, and their targets."""
        labels = batch.labels + task.classes.start
        if not self.config.distort:
            return batch.pixels, labels, labels
        pixels, targets = distort(batch.pixels, labels, task.classes.stop, random)
        return pixels, labels, targets

    def _memorise(self, task: Task) -> None:
        queries, features = self._pass(task.images)
        own = self._generator()
        prompts = parts.generate(own, queries).prompts if own else queries[:, None][:, :0]
        self.kept |= memorise(self.kept, task, queries, features, prompts)

    def _pass(self, images: Sequence[Image]) -> tuple[Tensor, Tensor]:
        """Each image's query and feature."""
        vit, block = self.backbone, self.config.generator_block
        own = {name: tensor.to(vit.device) for name, tensor in self._generator().items()}

        def upper(tokens: Tensor) -> Tensor:
            x = tokens.to(vit.device)
            return vit.finish(
                x, block, inputs=parts.generate(own, x[:, 0]).prompts if own else None
            )

        rows = [(x[:, 0].clone(), self.bank.one_batch(upper, x)) for x in self._tokens(images)]
        queries, features = map(torch.cat, zip(*rows, strict=True))
        return queries, features

    def _tokens(self, images: Sequence[Image]) -> Iterator[Tensor]:
        """The frozen lower blocks' output, batch by batch. It is remembered while there is room."""
        bank, stem = self.bank, partial(self.backbone.stem, blocks=self.config.generator_block)
        with progress.job(len(images)):
            for start in range(0, len(images), bank.batch_size):
                batch, new = images[start : start + bank.batch_size], {}
                if missing := [image for image in batch if image.key not in self._lower]:
                    rows = bank.one_batch(stem, stack(missing, self.config.image_size))
                    new = {image.key: row for image, row in zip(missing, rows, strict=True)}
                    if bank.folder and len(self._lower) * rows[0].nbytes < _MOST_BYTES:
                        self._lower |= new
                known = ChainMap(new, self._lower)
                yield torch.stack([known[image.key] for image in batch])
                progress.advance("features", len(batch))
