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
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from hidekit import progress
from hidekit.backbone import modules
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
_LARGE, _LARGE_ON_CPU = 160, 4  # From this size on, a few images fill the products and the cache.

Forward = Callable[[Tensor, Tensor], Tensor]
"""Features from a batch's pixels and whatever was given for each of its images."""


class Bank:
    """Features from one backbone at one size and precision, kept under `folder` if one is given."""

    def __init__(self, config: Config, folder: Path | None = None) -> None:
        self.config = config
        self.device = choose_device(config.device)
        self.precision = choose_precision(config.precision, self.device)
        self.weights = find_weights(config.backbone, config.architecture, config.seed)
        few = self.device.type == "cpu" and config.image_size >= _LARGE
        self.batch_size = _LARGE_ON_CPU if few else _BATCH[self.device.type]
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
        return self.load_backbone(trainable=False)

    def load_backbone(self, trainable: bool) -> "Backbone":
        """A copy of its own, which the bank's features do not depend on."""
        from hidekit.backbone.loading import load_vit
        from hidekit.backbone.vit import Backbone

        vit, normalisation = load_vit(self.weights, self.config.image_size)
        if self.config.normalise == "none":
            normalisation = (0.0,) * 3, (1.0,) * 3
        prefix_input = self.config.prefix == "input"
        dtype = DTYPES[self.precision]
        backbone = Backbone(vit, normalisation, dtype, prefix_input, trainable).to(self.device)
        if not trainable and self.config.compile != "on":  # The compiler has its own layouts.
            backbone.pack()
        return backbone

    def uninstructed(self, images: Sequence[Image]) -> Tensor:
        """f(x) for each image, as [N, width] on the CPU."""
        return self.fixed(images, self._name(None), lambda pixels: self.backbone(pixels))

    def instructed(
        self, images: Sequence[Image], prompts: Sequence[Tensor], which: Tensor
    ) -> Tensor:
        """f(x; p) for each image, under the prompt that `which` [N] gives it."""

        def forward(pixels: Tensor, chosen: Tensor) -> Tensor:
            own = torch.stack([prompts[index] for index in chosen.tolist()]).to(self.device)
            return modules.instructed(self.backbone, self.config.module, pixels, own)

        names = {index: self._name(prompts[index]) for index in set(which.tolist())}
        return self._features(images, names, which.tolist(), forward)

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
            return torch.stack(list(self._rows(images, given, forward)))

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
                for (key, index), row in zip(wanted, self._rows(todo, given, forward), strict=True):
                    new[index][key] = row
        finally:  # What was computed before an interruption is kept.
            for index, rows in new.items():
                tables[index] |= rows
                self._write(names[index], rows)
        return torch.stack([tables[index][image.key] for image, index in pairs])

    def _rows(self, images: Sequence[Image], given: Tensor, forward: Forward) -> Iterator[Tensor]:
        for start in range(0, len(images), self.batch_size):
            batch = slice(start, start + self.batch_size)
            pixels = stack(images[batch], self.config.image_size)
            yield from self.one_batch(forward, pixels, given[batch])
            progress.advance("features", len(given[batch]))

    @torch.no_grad()
    def one_batch(self, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """`forward` on at most `batch_size` rows of `inputs`, as a result on the CPU."""
        # Kernels differ by shape in their last bits. Padding to one shape makes a stored feature
        # the same whichever run computes it first, and in whatever company.
        count = len(inputs[0])
        rows = torch.arange(self.batch_size if self._padded else count).clamp(max=count - 1)
        features = forward(*(tensor[rows] for tensor in inputs))[:count].cpu()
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
        kind = self.config.prefix if self.config.module == "prefix" else [self.config.module]
        return digest(content, list(prompt.shape), kind)[:16]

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
        content = save({"images": images, "features": torch.stack([*rows.values()])})
        with suppress(FileNotFoundError):  # The bank was deleted at this very moment.
            write_atomically(file, content)
        self._files_read.add(file)


def fingerprint(state: dict[str, Tensor]) -> str:
    """A name for the features of a model with these tensors."""
    return hashlib.sha256(save({k: v.contiguous() for k, v in state.items()})).hexdigest()[:16]
