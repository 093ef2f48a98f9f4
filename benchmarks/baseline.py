"""The work of HiDe-Prompt's released recipe, in plain fp32 timm.

It makes the passes that the released code makes: TII trains on images in a run of its own, every
WTP step has a pass without the prompt, and all seen tasks are tested before and after alignment.
"""

import torch
import torch.nn.functional as F
from PIL import Image as Pillow
from torch import Tensor, nn
from torch.distributions import MultivariateNormal
from torchvision.transforms import v2

from hidekit.backbone.bank import Bank
from hidekit.backbone.loading import load_vit
from hidekit.data.images import Image
from hidekit.data.stream import Stream, Task, class_tasks
from hidekit.runs.config import Config

ALIGN_EPOCHS, TII_SAMPLES, TAP_SAMPLES = 30, 24, 120
Gaussians = list[tuple[Tensor, Tensor]]


class PrefixAttention(nn.Module):
    """timm's fused attention, with rows joined to its keys and values."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.inner = attention
        self.rows: Tensor | None = None

    def forward(self, x: Tensor, **_: object) -> Tensor:
        q, k, v = self.inner.qkv(x).chunk(3, dim=-1)
        if self.rows is not None:
            k, v = torch.cat([self.rows[:, 0], k], 1), torch.cat([self.rows[:, 1], v], 1)
        q, k, v = (t.unflatten(-1, (self.inner.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
        return self.inner.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def align(head: nn.Module, classes: Gaussians, per_class: int) -> None:
    """Each epoch factorises every covariance anew, and takes a step for each class."""
    sgd = torch.optim.SGD(head.parameters(), 0.005, momentum=0.9, weight_decay=5e-4)
    for _ in range(ALIGN_EPOCHS):
        samples = torch.cat([MultivariateNormal(*each).sample([per_class]) for each in classes])
        for rows in torch.randperm(len(samples), device=samples.device).split(per_class):
            sgd.zero_grad()
            F.cross_entropy(head(samples[rows]), rows // per_class).backward()
            sgd.step()


def gaussian(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.mean(0), rows.T.cov() + 1e-4 * torch.eye(rows.shape[1], device=rows.device)


class Baseline:
    def __init__(self, config: Config, classes: int) -> None:
        bank = Bank(config)
        self.config, self.device = config, bank.device
        self.vit = load_vit(bank.weights, config.image_size)[0].eval().requires_grad_(False)
        for block in self.vit.to(self.device).blocks[: config.prompt_blocks]:
            block.attn = PrefixAttention(block.attn)
        width, size = self.vit.embed_dim, config.image_size
        mlp = nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, classes)
        self.router = nn.Sequential(*mlp).to(self.device)
        self.head = nn.Linear(width, classes).to(self.device)
        shape = config.tasks, config.prompt_blocks, 2, config.prompt_length, width
        self.prompts = (2 * torch.rand(shape, device=self.device) - 1).requires_grad_()
        self.instructed: Gaussians = []
        self.resize = v2.Resize((size, size))
        self.augment = v2.Compose([v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()])

    def features(self, pixels: Tensor, tasks: Tensor | None = None) -> Tensor:
        for index, block in enumerate(self.vit.blocks[: self.config.prompt_blocks]):
            block.attn.rows = None if tasks is None else self.prompts[tasks, index]
        return self.vit(pixels / 255)

    def new_adam(self) -> torch.optim.Adam:
        return torch.optim.Adam([self.prompts, *self.head.parameters()], self.config.lr)

    def step(self, pixels: Tensor, labels: Tensor, task: Task, adam: torch.optim.Adam) -> Tensor:
        """`labels` count within the task."""
        self.router(self.features(pixels)).argmax(1)  # Training ignores this choice of prompt.
        features = self.features(pixels, torch.full_like(labels, task.index))
        rows = torch.cat([*(mean[None] for mean, _ in self.instructed), features])
        cr = F.cross_entropy(rows @ rows.T / 0.8, torch.arange(len(rows), device=self.device))
        loss = F.cross_entropy(self.head(features)[:, task.classes], labels) + 0.1 * cr
        return self.descend(loss, adam)

    def descend(self, loss: Tensor, adam: torch.optim.Adam) -> Tensor:
        adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 1.0)
        adam.step()
        return loss.detach()

    def run(self, stream: Stream) -> None:
        tasks, uninstructed = [stream.task(t) for t in range(self.config.tasks)], []
        for task in tasks:
            adam = torch.optim.Adam(self.router.parameters(), 0.0005)
            for pixels, labels in self.epochs(task):
                logits = self.router(self.features(pixels))[:, task.classes]
                self.descend(F.cross_entropy(logits, labels), adam)
            self.test(stream, task, prompted=False)
            uninstructed += self.statistics(task, prompted=False)
            if task.index:
                align(self.router, uninstructed, TII_SAMPLES)
            self.test(stream, task, prompted=False)
        for task in tasks:
            adam = self.new_adam()
            self.prompts.data[task.index] = self.prompts.data[max(task.index - 1, 0)]
            for pixels, labels in self.epochs(task):
                self.step(pixels, labels, task, adam).item()
            self.instructed += self.statistics(task, prompted=True)
            if task.index:
                self.test(stream, task, prompted=True)
                align(self.head, self.instructed, TAP_SAMPLES)
            self.test(stream, task, prompted=True)

    def load(self, images: list[Image], transform: nn.Module) -> Tensor:
        pictures = (transform(Pillow.fromarray(image.decode())) for image in images)
        return torch.stack([*map(v2.functional.pil_to_tensor, pictures)]).to(self.device)

    def epochs(self, task: Task):
        for _ in range(self.config.epochs):
            for rows in torch.randperm(len(task.images)).split(self.config.batch_size):
                pixels = self.load([task.images[row] for row in rows], self.augment)
                yield pixels, (task.labels[rows] - task.classes.start).to(self.device)

    def batches(self, images: list[Image]):
        for start in range(0, len(images), self.config.batch_size):
            yield self.load(images[start : start + self.config.batch_size], self.resize)

    @torch.no_grad()
    def statistics(self, task: Task, prompted: bool) -> Gaussians:
        features = [
            self.features(pixels, torch.full([len(pixels)], task.index) if prompted else None)
            for pixels in self.batches(task.images)
        ]
        return [*map(gaussian, task.by_class(torch.cat(features)))]

    @torch.no_grad()
    def test(self, stream: Stream, task: Task, prompted: bool) -> None:
        owners = class_tasks(stream.task_sizes).to(self.device)
        for pixels in self.batches(stream.seen(task.index).images):
            logits = self.router(self.features(pixels))[:, : task.classes.stop]
            if prompted:
                logits = self.head(self.features(pixels, owners[logits.argmax(1)]))
            logits.argmax(1).tolist()
