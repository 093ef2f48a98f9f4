"""The feature bank: each (image, prompt) feature is computed on first use and kept.

A feature is filed under the content of its backbone, prompt and image. Runs therefore share what
they have in common, and nothing stale can be read. Files are never changed, only added, so they
need no lock, and any of them may be deleted.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save
from torch import Tensor

from hidekit.backbone import modules
from hidekit.backbone.weights import find_weights
from hidekit.core import progress, tensors
from hidekit.core.errors import HidekitError
from hidekit.core.files import digest
from hidekit.core.hardware import DTYPES, choose_device, choose_precision, send
from hidekit.core.settings import Settings
from hidekit.data.images import Image
from hidekit.data.pixels import stack

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

FORMAT = 1
_BATCH, _BATCH_ON_CPU = 32, 25
_LARGE, _LARGE_ON_CPU = 160, 4  # From this size on, a few images fill the products and the cache.
_IN_FLIGHT = 64  # Batches that a GPU may work on while the host prepares the next.
_NORMALISATIONS = {
    "none": ((0.0,) * 3, (1.0,) * 3),
    "cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}

Forward = Callable[[Tensor, Tensor], Tensor]
"""Features from a batch's pixels, on the device, and what was given for each, on the CPU."""


class Bank:
    """Features from one backbone at one size and precision, kept under `folder` if one is given."""

    def __init__(
        self, config: Settings, folder: Path | None = None, tag: str | None = None
    ) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.precision = choose_precision(config.precision, self.device)
        self.weights = find_weights(config.backbone, config.architecture, config.seed, tag)
        on_cpu = _LARGE_ON_CPU if config.image_size >= _LARGE else _BATCH_ON_CPU
        self.batch_size = on_cpu if self.device.type == "cpu" else _BATCH
        self.identity = self.identity_at(self.precision)
        self.folder = folder / f"v{FORMAT}-{self.identity[:16]}" if folder else None
        self.memory: dict[bytes, Tensor] = {}  # For a method to keep what it needs in every task.
        self._padded = folder is not None or self.precision != "fp32"
        self._tables: dict[str, dict[bytes, Tensor]] = {}
        self._files_read: set[Path] = set()

    def identity_at(self, precision: str) -> str:
        weights, config = self.weights, self.config
        view = config.image_size, config.normalise, precision
        cropped = [config.test_crop] if config.test_crop < 1 else []
        return digest(weights.sha256, weights.description, *view, *cropped)

    @cached_property
    def backbone(self) -> "Backbone":
        """Loaded on first use: a complete bank never needs it."""
        backbone = self.load_backbone(trainable=False)
        if self.config.compile != "on":  # The compiler has its own layouts.
            backbone.pack()
        return backbone

    def load_backbone(self, trainable: bool) -> "Backbone":
        """A copy of its own, which the bank's features do not depend on."""
        from hidekit.backbone.loading import load_vit
        from hidekit.backbone.vit import Backbone

        vit, native = load_vit(self.weights, self.config.image_size)
        normalisation = _NORMALISATIONS.get(self.config.normalise, native)
        prefix_input = self.config.of_method.get("prefix") == "input"
        dtype = DTYPES[self.precision]
        return Backbone(vit, normalisation, dtype, prefix_input, trainable).to(self.device)

    def pixels(self, images: Sequence[Image]) -> Tensor:
        """As the backbone receives them outside training."""
        return stack(images, self.config.image_size, self.device, self.config.test_crop)

    def uninstructed(self, images: Sequence[Image]) -> Tensor:
        """f(x) for each image, as [N, width] on the CPU."""
        return self.fixed(images, self._name(None), lambda pixels: self.backbone(pixels))

    def instructed(
        self, images: Sequence[Image], prompts: Sequence[Tensor], which: Tensor | None = None
    ) -> Tensor:
        """f(x; p) for each image, under the prompt that `which` [N] gives it, or the only one."""
        stacked = send(torch.stack(list(prompts)), self.device)

        def forward(pixels: Tensor, chosen: Tensor) -> Tensor:
            each = stacked[send(chosen, self.device)]
            return modules.instructed(self.backbone, self.config.module, pixels, each)

        chosen = [0] * len(images) if which is None else which.tolist()
        return self._features(
            images, {i: self._name(prompts[i]) for i in {*chosen}}, chosen, forward
        )

    def fixed(
        self, images: Sequence[Image], name: str, model: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Features of a `model` that changes no more. `name` is the `fingerprint` of its state."""
        return self._features(images, {0: name}, [0] * len(images), lambda x, _: model(x))

    def passing(
        self, images: Sequence[Image], forward: Forward, given: Tensor | None = None
    ) -> Tensor:
        """Features of a model that is still changing. They are not kept."""
        given = torch.zeros(len(images)) if given is None else given
        with progress.job(len(images)):
            return torch.cat(list(self._passes(images, given, forward)))

    def missing(self, images: Sequence[Image], prompt: Tensor | None) -> int:
        """How many of `images` the backbone would have to see under `prompt`."""
        table = self._table(self._name(prompt))
        return sum(image.key not in table for image in images)

    @contextmanager
    def scratch(self, batch_size: int | None) -> Iterator[None]:
        """Compute in batches of `batch_size`, then forget the features held in memory.

        Half precision keeps its one shape, since there another kernel could change a label.
        """
        usual = self.batch_size
        self.batch_size = batch_size if batch_size and not self._padded else usual
        try:
            yield
        finally:
            self.batch_size, self._tables, self._files_read = usual, {}, set()

    def _features(
        self, images: Sequence[Image], names: dict[int, str], which: list[int], forward: Forward
    ) -> Tensor:
        """Each image's feature from the table `names[which]`. `forward` receives `which`."""
        tables = {index: self._table(name) for index, name in names.items()}
        pairs = list(zip(images, which, strict=True))
        wanted = {(image.key, i): image for image, i in pairs if image.key not in tables[i]}
        todo, given = list(wanted.values()), torch.tensor([index for _, index in wanted])
        new: dict[int, dict[bytes, Tensor]] = {index: {} for index in names}
        try:
            with progress.job(len(todo)):
                rows = (row for some in self._passes(todo, given, forward) for row in some)
                for (key, index), row in zip(wanted, rows, strict=True):
                    new[index][key] = row
        finally:  # What was computed before an interruption is kept.
            for index, computed in new.items():
                tables[index] |= computed
                self._write(names[index], computed)
        return torch.stack([tables[index][image.key] for image, index in pairs])

    @torch.no_grad()
    def _passes(self, images: Sequence[Image], given: Tensor, forward: Forward) -> Iterator[Tensor]:
        size, results = self.batch_size, []
        for start in range(0, len(images), size):
            pixels, part = self.pixels(images[start : start + size]), given[start : start + size]
            if self._padded and len(part) < size:
                # Kernels differ by shape in their last bits. Padding to one shape makes a feature
                # the same whichever run computes it first, and in whatever company.
                rows = torch.arange(size).clamp(max=len(part) - 1)
                pixels, part = pixels[send(rows, self.device)], part[rows]
            results.append(forward(pixels, part)[: len(images) - start])
            progress.advance("features", len(results[-1]))
            if pixels.is_cpu or len(results) == _IN_FLIGHT or start + size >= len(images):
                features, results = torch.cat(results).cpu(), []
                if not features.isfinite().all():
                    raise HidekitError(
                        f"Feature extraction gave non-finite values in {self.precision}; "
                        "check the weights, lower lr, or set precision to fp32."
                    )
                yield features

    def _name(self, prompt: Tensor | None) -> str:
        if prompt is None:
            return "uninstructed"
        content = hashlib.sha256(prompt.numpy().tobytes()).hexdigest()
        kind = self.config.prefix if self.config.module == "prefix" else [self.config.module]
        return digest(content, list(prompt.shape), kind)[:16]

    def _table(self, name: str) -> dict[bytes, Tensor]:
        table = self._tables.setdefault(name, {})
        files = set((self.folder / name).glob("*.safetensors")) if self.folder else set()
        for file in sorted(files - self._files_read):
            self._files_read.add(file)
            try:
                shard, _ = tensors.load(file)
                table |= zip(map(bytes, shard["images"].numpy()), shard["features"], strict=True)
            except (tensors.Damaged, KeyError):  # It is computed again when it is needed.
                with suppress(OSError):
                    file.unlink()
        return table

    def _write(self, name: str, rows: dict[bytes, Tensor]) -> None:
        if self.folder is None or not rows:
            return
        keys = b"".join(rows)
        images = torch.frombuffer(bytearray(keys), dtype=torch.uint8).view(len(rows), -1)
        file = self.folder / name / f"{hashlib.sha256(keys).hexdigest()[:16]}.safetensors"
        with suppress(HidekitError):  # It is only a cache, and may be read-only, or just deleted.
            tensors.save(file, {"images": images, "features": torch.stack([*rows.values()])})
        self._files_read.add(file)


class Live(Bank):
    """Passes all the images that it is given at once, with gradients, and keeps nothing."""

    def __init__(self, bank: Bank, backbone: "Backbone") -> None:
        super().__init__(bank.config, tag=bank.weights.tag)
        self.backbone = backbone
        self.copies: list[Backbone] = []  # The one that a method trained, if it did.

    def load_backbone(self, trainable: bool) -> "Backbone":
        if not self.copies:
            self.copies.append(super().load_backbone(trainable))
        return self.copies[0]

    def _features(
        self, images: Sequence[Image], names: dict[int, str], which: list[int], forward: Forward
    ) -> Tensor:
        return self.passing(images, forward, torch.tensor(which))

    def passing(
        self, images: Sequence[Image], forward: Forward, given: Tensor | None = None
    ) -> Tensor:
        given = torch.zeros(len(images)) if given is None else given
        return forward(self.pixels(images), given).cpu()


def fingerprint(state: tensors.State) -> str:
    """A name for the features of a model with these tensors."""
    return hashlib.sha256(save({k: v.contiguous() for k, v in state.items()})).hexdigest()[:16]
