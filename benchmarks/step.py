"""Time a training step and a prediction beside plain fp32 timm doing the same work.

Both sides get the same weights, images, prompt, loss and optimiser, and take turns, so that a
change in the machine's speed affects both. In fp32 their results are first checked to agree.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from time import perf_counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hidekit.backbone.loading import load_vit
from hidekit.bank import Bank
from hidekit.config import Config, configure
from hidekit.hardware import generator
from hidekit.methods.trainer import Batch
from hidekit.methods.wtp import WithinTask

TASKS, CLASSES = 10, 10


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


class Plain:
    """The step as one would write it with timm."""

    def __init__(self, config: Config, bank: Bank, start: WithinTask) -> None:
        vit, _ = load_vit(bank.weights, config.image_size)
        self.config, self.vit = config, vit.eval().requires_grad_(False).to(bank.device)
        self.mean, self.std = bank.backbone.mean, bank.backbone.std
        for block in vit.blocks[: config.prompt_blocks]:
            block.attn = PrefixAttention(block.attn)
        self.trained = [t.detach().clone().requires_grad_() for t in start.optimiser.parameters]
        groups = [{"params": self.trained[:1], "lr": config.lr}, {"params": self.trained[1:]}]
        self.adam = torch.optim.Adam(groups, lr=config.head_lr)

    def features(self, pixels: Tensor, prefix: Tensor | None = None) -> Tensor:
        for index, block in enumerate(self.vit.blocks[: self.config.prompt_blocks]):
            block.attn.rows = None if prefix is None else prefix[:, index]
        return self.vit((pixels - self.mean) / self.std)

    def step(self, pixels: Tensor, labels: Tensor) -> Tensor:
        prompt, weight, bias = self.trained
        features = self.features(pixels, prompt.expand(len(pixels), -1, -1, -1, -1))
        similarity = features @ features.T / self.config.cr_temperature
        cr = F.cross_entropy(similarity, torch.arange(len(pixels), device=pixels.device))
        loss = F.cross_entropy(features @ weight.T + bias, labels) + self.config.cr_weight * cr
        self.adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.adam.step()
        return loss.detach()


def medians(jobs: dict[str, Callable[[], Tensor]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats + 2):
        for name, job in jobs.items():
            started = perf_counter()
            job().sum().item()  # Reading a value waits for the device.
            times[name].append(perf_counter() - started)
    return {name: median(seconds[2:]) for name, seconds in times.items()}


def main(config: Config, repeats: int) -> None:
    torch.manual_seed(0)
    bank = Bank(config)
    device, width, size = bank.device, bank.backbone.width, config.image_size
    full = WithinTask(replace(config, keep_patches=1), bank, CLASSES, [])
    plain, recipe = Plain(config, bank, full), WithinTask(config, bank, CLASSES, [])
    pixels = torch.randint(0, 256, (config.batch_size, 3, size, size), device=device)
    labels = torch.randint(0, CLASSES, (config.batch_size,), device=device)
    unseen = torch.randint(0, 256, (bank.batch_size, 3, size, size), device=device)
    prompts = torch.rand(TASKS, *full.own.shape, device=device)
    router, head = (torch.randn(width, n, device=device) / width for n in (TASKS, TASKS * CLASSES))

    def step(model: WithinTask) -> Tensor:
        tokens = bank.backbone.draw_tokens(len(pixels), model.config.keep_patches, generator(0))
        loss = model.loss(Batch(pixels, labels, torch.arange(len(pixels)), tokens))
        model.optimiser.step(loss)
        return loss.detach()

    @torch.no_grad()
    def predict(features: Callable[..., Tensor]) -> Tensor:
        return features(unseen, prompts[(features(unseen) @ router).argmax(1)]) @ head

    training = {"plain": lambda: plain.step(pixels, labels), "hidekit": lambda: step(full)}
    prediction = {
        "plain": lambda: predict(plain.features),
        "hidekit": lambda: predict(bank.backbone),
    }
    if bank.precision == "fp32":
        for jobs in (training, training, prediction):  # The second loss checks the first update.
            torch.testing.assert_close(jobs["hidekit"](), jobs["plain"](), atol=1e-3, rtol=1e-3)

    trained = medians(training | {"recipe": lambda: step(recipe)}, repeats)
    predicted = medians(prediction, repeats)
    rows = [
        (f"Training step, {len(pixels)} images", trained["plain"], trained["hidekit"]),
        (f"Prediction, {len(unseen)} images", predicted["plain"], predicted["hidekit"]),
    ]
    if config.keep_patches < 1:
        name = f"Training step, hidekit alone on {config.keep_patches:.0%} of the patches"
        rows.append((name, trained["plain"], trained["recipe"]))
    print(f"{config.backbone} at {size} px on {device}, {torch.get_num_threads()} threads\n")
    print(f"| | Plain timm, fp32 | hidekit, {bank.precision} | Ratio |\n|---|--:|--:|--:|")
    for name, theirs, ours in rows:
        print(f"| {name} | {1000 * theirs:.0f} ms | {1000 * ours:.0f} ms | {theirs / ours:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", default="laptop")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = dict(setting.split("=", 1) for setting in arguments.settings)
    main(configure(arguments.scale, **settings), arguments.repeats)
