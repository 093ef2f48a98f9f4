"""The feature bank: each (image, prompt) feature is computed on first use and kept.

A feature is filed under the content of its backbone, prompt and image. Runs therefore share what
they have in common, and nothing stale can be read. Files are never changed, only added, so they
need no lock, and any of them may be deleted.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from hidekit import progress
from hidekit.backbone.weights import find_weights
from hidekit.config import Config
from hidekit.data.images import Image, stack
from hidekit.errors import HidekitError
from hidekit.files import digest, write_atomically
from hidekit.hardware import DTYPES, choose_device, choose_precision

if TYPE_CHECKING:
    from hidekit.backbone.vit import Backbone

FORMAT = 1
_BATCH = {"cpu": 25, "mps": 64, "cuda": 256}


class Bank:
    """Features from one backbone at one size and precision, kept under `folder` if one is given."""

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.precision = choose_precision(config.precision, self.device)
        self.weights = find_weights(config.backbone, config.architecture)
        self.batch_size = _BATCH[self.device.type]
        self.identity = digest(
            self.weights.sha256,
            self.weights.description,
            config.image_size,
            config.normalise,
            self.precision,
        )
        self.folder = folder / f"v{FORMAT}-{self.identity[:16]}" if folder else None
        self._padded = folder is not None or self.precision != "fp32"
        self._tables: dict[str, dict[bytes, Tensor]] = {}
        self._files_read: set[Path] = set()

    @cached_property
    def backbone(self) -> "Backbone":
        """Loaded on first use: a complete bank never needs it."""
        from hidekit.backbone.loading import load_vit
        from hidekit.backbone.vit import Backbone

        vit, normalisation = load_vit(self.weights, self.config.image_size)
        if self.config.normalise == "none":
            normalisation = (0.0,) * 3, (1.0,) * 3
        prefix_input = self.config.prefix == "input"
        return Backbone(vit, normalisation, DTYPES[self.precision], prefix_input).to(self.device)

    def uninstructed(self, images: Sequence[Image]) -> Tensor:
        """f(x) for each image, as [N, width] on the CPU."""
        return self._features(images, [None], [0] * len(images))

    def instructed(
        self, images: Sequence[Image], prompts: Sequence[Tensor], which: Tensor
    ) -> Tensor:
        """f(x; p) for each image, under the prompt that `which` [N] gives it."""
        return self._features(images, prompts, which.tolist())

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
        self, images: Sequence[Image], prompts: Sequence[Tensor | None], which: list[int]
    ) -> Tensor:
        names = {index: self._name(prompts[index]) for index in set(which)}
        tables = {index: self._table(name) for index, name in names.items()}
        pairs = list(zip(images, which, strict=True))
        wanted = {(image.key, i): image for image, i in pairs if image.key not in tables[i]}
        todo = [(image, index) for (_, index), image in wanted.items()]
        new: dict[int, dict[bytes, Tensor]] = {index: {} for index in names}
        try:
            with progress.job(len(todo)):
                for start in range(0, len(todo), self.batch_size):
                    batch = todo[start : start + self.batch_size]
                    features = self._compute(batch, prompts)
                    for (image, index), feature in zip(batch, features, strict=True):
                        new[index][image.key] = feature
                    progress.advance("features", len(batch))
        finally:  # What was computed before an interruption is kept.
            for index, rows in new.items():
                tables[index] |= rows
                self._write(names[index], rows)
        return torch.stack([tables[index][image.key] for image, index in pairs])

    @torch.no_grad()
    def _compute(self, batch: list[tuple[Image, int]], prompts: Sequence[Tensor | None]) -> Tensor:
        # Kernels differ by shape in their last bits. Padding to one shape makes a stored feature
        # the same whichever run computes it first, and in whatever company.
        rows = torch.arange(self.batch_size if self._padded else len(batch)).clamp(
            max=len(batch) - 1
        )
        pixels = stack([image for image, _ in batch], self.config.image_size)[rows]
        chosen = [prompt for _, index in batch if (prompt := prompts[index]) is not None]
        prefix = torch.stack(chosen)[rows].to(self.device) if chosen else None
        features = self.backbone(pixels, prefix)[: len(batch)].cpu()
        if not features.isfinite().all():
            raise HidekitError(
                f"Feature extraction gave non-finite values in {self.precision}; "
                "check the weights, or set precision to fp32."
            )
        return features

    def _name(self, prompt: Tensor | None) -> str:
        if prompt is None:
            return "uninstructed"
        content = hashlib.sha256(prompt.numpy().tobytes()).hexdigest()
        return digest(content, list(prompt.shape), self.config.prefix)[:16]

    def _table(self, name: str) -> dict[bytes, Tensor]:
        table = self._tables.setdefault(name, {})
        files = set((self.folder / name).glob("*.safetensors")) if self.folder else set()
        for file in sorted(files - self._files_read):
            try:
                shard = load(file.read_bytes())
            except (SafetensorError, FileNotFoundError):  # Damaged: computed again when needed.
                file.unlink(missing_ok=True)
                continue
            table |= zip(map(bytes, shard["images"].numpy()), shard["features"], strict=True)
            self._files_read.add(file)
        return table

    def _write(self, name: str, rows: dict[bytes, Tensor]) -> None:
        if self.folder is None or not rows:
            return
        keys = b"".join(rows)
        images = torch.frombuffer(bytearray(keys), dtype=torch.uint8).view(len(rows), -1)
        file = self.folder / name / f"{hashlib.sha256(keys).hexdigest()[:16]}.safetensors"
        write_atomically(file, save({"images": images, "features": torch.stack([*rows.values()])}))
        self._files_read.add(file)
