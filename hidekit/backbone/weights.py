"""Finding a backbone's weights. Hashing them needs no model, so a stored run is found quickly."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hidekit.downloads import Published, fetch
from hidekit.errors import HidekitError, listing
from hidekit.files import digest

ALIASES = {
    "dinov2-small": "facebook/dinov2-small",
    "sup-21k": "google/vit-base-patch16-224-in21k",
    "sup-21k-1k": "google/vit-base-patch16-224",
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


def find_weights(name: str, architecture: str | None = None, seed: int = 0) -> Weights:
    """Resolve an alias, a path, a hub id or a timm name, downloading if need be."""
    description: dict[str, Any] = {}
    if name in UNTRAINED:
        description = {"architecture": "vit_tiny_patch16_224", "model_args": UNTRAINED[name]}
        return Weights(None, digest(description, seed), description)
    if name in CHECKPOINTS:
        file = fetch(name, CHECKPOINTS[name], name)
    elif name not in ALIASES and Path(name).exists():
        file, beside = _local(Path(name))
        description = _read_descriptions(beside)
    elif "/" in (repo := ALIASES.get(name, name)) and not repo.startswith("timm/"):
        if repo.count("/") > 1 or repo.startswith((".", "/", "~")):
            raise _unknown(name)
        beside = [_download(name, repo, part) for part in _DESCRIPTIONS]
        file, description = _download(name, repo, _WEIGHT_FILES[0]), _read_descriptions(beside)
    else:
        file, description = _timm(name)
    if architecture is not None:
        description = {"architecture": architecture}
    status = file.stat()
    return Weights(file, _sha256(file, status.st_size, status.st_mtime_ns), description)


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


def _timm(name: str) -> tuple[Path, dict[str, Any]]:
    import timm

    architecture = ALIASES.get(name, name).removeprefix("timm/")
    try:
        published = timm.models.get_pretrained_cfg(architecture)
    except RuntimeError as error:  # An unknown tag.
        raise _unknown(name) from error
    if published is None or not published.hf_hub_id:
        raise _unknown(name)
    file = _download(name, published.hf_hub_id, _WEIGHT_FILES[0])
    return file, {"architecture": architecture}


def _download(name: str, repo: str, filename: str) -> Path:
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(repo, filename)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repo, filename))
    except Exception as error:  # The hub's errors have no common base.
        raise HidekitError(
            f"Could not download {filename} of backbone {name!r} from huggingface.co/{repo} "
            f"({type(error).__name__}); check the network, or choose from: {_CHOICES}."
        ) from error


_CHOICES = f"{', '.join(BACKBONES)}, a timm ViT name, a hub id, or an existing checkpoint's path"


def _unknown(name: str) -> HidekitError:
    return HidekitError(f"Unknown backbone {name!r}; choose from: {_CHOICES}.")


@cache
def _sha256(file: Path, size: int, modified: int) -> str:
    """`size` and `modified` make a rewritten file miss the cache."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
