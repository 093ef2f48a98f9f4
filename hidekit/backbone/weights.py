"""Finding a backbone's weights. Hashing them needs no model, so a stored run is found quickly."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hidekit.core.downloads import Published, fetch, from_hub
from hidekit.core.errors import Absent, HidekitError, listing
from hidekit.core.files import digest

ALIASES = {
    "dinov2-small": "facebook/dinov2-small",
    "sup-21k": "google/vit-base-patch16-224-in21k",
    "sup-21k-1k": "google/vit-base-patch16-224",
    "augreg-21k": "timm/vit_base_patch16_224.augreg_in21k",
    "dino-1k": "timm/vit_base_patch16_224.dino",
}
_IBOT = "https://lf3-nlp-opensource.bytetos.com/obj/nlp-opensource/archive/2022/ibot"
CHECKPOINTS = {  # Not on the hub, and published without checksums.
    "ibot-21k": Published(f"{_IBOT}/vitb_16_pt22k/checkpoint.pth"),
    "ibot-1k": Published(f"{_IBOT}/vitb_16/checkpoint_teacher.pth"),
    "moco-1k": Published("https://dl.fbaipublicfiles.com/moco-v3/vit-b-300ep/vit-b-300ep.pth.tar"),
}
UNTRAINED = {  # APG's ViT with as many parameters as ResNet-18, and one that a CPU can train.
    "scratch": {"embed_dim": 256, "depth": 12, "num_heads": 8, "patch_size": 16},
    "scratch-small": {"embed_dim": 96, "depth": 6, "num_heads": 3, "patch_size": 7},
}
BACKBONES = (*ALIASES, *CHECKPOINTS, *UNTRAINED)
SHAPES = dict.fromkeys(BACKBONES, (768, 12, 16)) | {  # Width, depth and patch size.
    "dinov2-small": (384, 12, 14),
    "facebook/dinov2-base": (768, 12, 14),
    **{name: (v["embed_dim"], v["depth"], v["patch_size"]) for name, v in UNTRAINED.items()},
}
MOCO_SMALL = "moco-v3-small"  # A value of `architecture`: timm has no ViT-S with 12 heads.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Weights:
    """A checkpoint, its hash, and what its publisher says of the architecture and the input.

    `description` is a transformers configuration (it has `model_type`), a timm one (it has
    `architecture`), or empty for a bare file. Untrained weights have no file: they are drawn
    from their hash.
    """

    file: Path | None
    sha256: str
    description: dict[str, Any]
    tag: str | None = None  # The full timm name that a bare one stands for.

    @property
    def identity(self) -> str:
        return digest(self.sha256, self.description)

    def check_unchanged(self) -> None:
        if self.file and _sha256(self.file) != self.sha256:
            raise HidekitError(f"{self.file} changed while it was in use; start again.")


def find_weights(
    name: str, architecture: str | None = None, seed: int = 0, tag: str | None = None
) -> Weights:
    """Resolve an alias, a path, a hub id or a timm name, downloading if need be.

    A stored run gives its `tag`, since timm may change which weights a bare name stands for.
    """
    description: dict[str, Any] = {}
    repo = ALIASES.get(name, name)
    if name in UNTRAINED:
        description = {"architecture": "vit_tiny_patch16_224", "model_args": UNTRAINED[name]}
        return Weights(None, digest(description, seed), description)
    if name in CHECKPOINTS:
        file = fetch(name, CHECKPOINTS[name], name)
    elif name not in ALIASES and Path(name).exists():
        file, beside = _local(Path(name))
        description = _read_descriptions(beside)
    elif "/" in repo and not repo.startswith("timm/"):
        if repo.count("/") > 1 or repo.startswith((".", "/", "~")):
            raise _unknown(name)
        description = _read_descriptions([from_hub(repo, part) for part in _DESCRIPTIONS])
        file = from_hub(repo, _WEIGHT_FILES[0], _megabytes(name))
    else:
        description = {"architecture": repo.removeprefix("timm/")}
        file, tag = _timm(name, tag or description["architecture"])
    if architecture is not None:
        description, tag = _describe(architecture), None
    return Weights(file, _sha256(file), description, tag)


def _describe(architecture: str) -> dict[str, Any]:
    if architecture == MOCO_SMALL:  # In all else, its input included, it is DINO's ViT-S/16.
        return {"architecture": "vit_small_patch16_224.dino", "model_args": {"num_heads": 12}}
    return {"architecture": architecture}


def _local(path: Path) -> tuple[Path, list[Path]]:
    if path.is_dir():
        files = [path / name for name in _WEIGHT_FILES if (path / name).is_file()]
        if not files:
            raise HidekitError(f"{path} holds no checkpoint; expected {listing(_WEIGHT_FILES)}.")
        path = files[0]
    # A config.json describes only the weights that its library saves beside it.
    beside = [path.parent / name for name in _DESCRIPTIONS if path.name in _WEIGHT_FILES]
    return path, [file for file in beside if file.is_file()]


def _read_descriptions(files: list[Path]) -> dict[str, Any]:
    description: dict[str, Any] = {}
    for file in files:
        try:
            description = json.loads(file.read_bytes()) | description
        except ValueError as error:
            raise HidekitError(f"{file} is not valid JSON ({error}).") from error
    return description


def _timm(name: str, architecture: str) -> tuple[Path, str]:
    import timm

    try:
        published = timm.models.get_pretrained_cfg(architecture)
    except RuntimeError as error:  # An unknown tag.
        raise _unknown(name) from error
    if published is None or not published.hf_hub_id:
        raise _unknown(name)
    file = from_hub(published.hf_hub_id, _WEIGHT_FILES[0], _megabytes(name))
    return file, f"{architecture.partition('.')[0]}.{published.tag}"


def _megabytes(name: str) -> int | None:
    """A block has 12 · width² weights of 4 bytes."""
    width, depth, _ = SHAPES.get(name, (0, 0, 0))
    return round(48e-6 * width**2 * depth) or None


def _unknown(name: str) -> HidekitError:
    return Absent(
        f"Unknown backbone {name!r}; choose from: {', '.join(BACKBONES)}, a timm ViT name, "
        "a hub id, or an existing checkpoint's path."
    )


def _sha256(file: Path) -> str:
    status = file.stat()
    return _hashed(file, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _hashed(file: Path, *status: int) -> str:
    """A rewritten file has another `status`, and so misses the cache."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
