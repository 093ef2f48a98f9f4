"""Building timm's `VisionTransformer` from a checkpoint, with every tensor accounted for."""

import math
import re
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import nn

from hidekit.backbone.formats import read_state
from hidekit.backbone.weights import MOCO_SMALL, Weights
from hidekit.core.errors import HidekitError, check_choice, listing
from hidekit.core.tensors import State

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

_IMAGENET = (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
_NORMALISATIONS = {"vit": ((0.5,) * 3, (0.5,) * 3), "clip": (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)}
_CLIP = {  # Its configuration leaves out what is at these defaults.
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "patch_size": 32,
    "hidden_act": "quick_gelu",
    "layer_norm_eps": 1e-5,
}
_PATCHES = "patch_embed.proj.weight"  # [width, channels, patch, patch]
_LUMA = (0.299, 0.587, 0.114)  # The grey of ITU-R 601, as in Pillow.
_UNUSED = re.compile(
    r"(head|head_dist|pre_logits|pooler|classifier|visual_projection)\."
    r"|(.*\.)?(mask_token|position_ids)|masked_embed"
)
_SHAPE = "hidden_size", "patch_size", "num_hidden_layers", "num_attention_heads", "layer_norm_eps"


def load_vit(weights: Weights, size: int) -> tuple[VisionTransformer, Normalisation]:
    """The model for `size`-pixel inputs, and the input mean and deviation that it expects."""
    if weights.file is None:
        with torch.random.fork_rng([]):  # timm draws from the global generator.
            torch.default_generator.manual_seed(int(weights.sha256[:15], 16))
            return _check_size(_from_timm_name(weights.description, size), size), _IMAGENET
    state, described = read_state(weights.file), weights.description
    weights.check_unchanged()
    if "architecture" in described:
        name = weights.tag or described["architecture"]
        vit = _from_timm_name(described | {"architecture": name}, size)
        published = vit.pretrained_cfg | described.get("pretrained_cfg", {})
        mean, std = published["mean"], published["std"]
    else:
        with torch.device("meta"):  # Drawing weights only to replace them takes most of the time.
            vit = _from_transformers(described, size) if described else _from_shapes(state, size)
        vit.to_empty(device="cpu")
        kind = "vit" if weights.file.suffix == ".npz" else described.get("model_type", "")
        mean, std = _NORMALISATIONS.get(kind.removesuffix("_vision_model"), _IMAGENET)
        mean, std = described.get("image_mean", mean), described.get("image_std", std)
    if _PATCHES in state and state[_PATCHES].shape[1] == 1:
        # The patch embedding is linear, so it can turn colour into grey by itself.
        state[_PATCHES] = state[_PATCHES] * torch.tensor(_LUMA).view(3, 1, 1)
        mean, std = np.mean(mean), np.mean(std)

    _check_size(vit, size)
    try:  # timm resizes the position embedding, and converts the formats that it knows.
        state = checkpoint_filter_fn(state, vit, adapt_layer_scale=True)
    except (RuntimeError, KeyError, ValueError) as error:
        raise HidekitError(f"{weights.file} does not fit the backbone ({error}).") from error
    state = {key: value for key, value in state.items() if not _UNUSED.match(key)}
    _check_matched(weights, state, vit.state_dict())
    vit.load_state_dict(state)
    return vit, (_per_channel(mean), _per_channel(std))


def check_heads(weights: Weights) -> None:
    """Refuse a bare file whose shapes fit published models with different numbers of heads.

    This is for new runs. A stored run on such a file keeps the heads that it was trained with.
    """
    if weights.file is None or weights.description or weights.file.suffix == ".npz":
        return
    state = read_state(weights.file)
    scaled = any(".ls1." in key or ".gamma_1" in key for key in state)  # MoCo has no layer scale.
    if _PATCHES in state and state[_PATCHES].shape == (384, 3, 16, 16) and not scaled:
        raise HidekitError(
            f"{weights.file} is a ViT-S/16, and does not tell its number of heads. Set "
            "architecture to vit_small_patch16_224.dino for 6 (DINO, iBOT, DeiT), to "
            f"{MOCO_SMALL} for 12 (MoCo v3), or to the model's timm name."
        )


def _per_channel(values: Any) -> tuple[float, ...]:
    return tuple(np.broadcast_to(values, 3).tolist())


def _check_size(vit: VisionTransformer, size: int) -> VisionTransformer:
    patch = vit.patch_embed.patch_size[0]
    if size % patch:
        below = max(size // patch, 1) * patch
        raise HidekitError(
            f"image_size={size} is not a multiple of this backbone's patch size, {patch}; "
            f"choose from: {below}, {below + patch} and so on."
        )
    return vit


def _from_timm_name(described: dict[str, Any], size: int) -> VisionTransformer:
    name = described["architecture"]
    arguments = described.get("model_args", {}) | {
        "num_classes": 0,
        "img_size": size,
        "in_chans": 3,
    }
    try:
        vit = timm.create_model(name, **arguments)
    except (RuntimeError, TypeError) as error:
        raise HidekitError(
            f"Could not build {name!r} as a timm ViT ({error}); "
            "choose from: timm.list_models('vit_*')."
        ) from error
    if not isinstance(vit, VisionTransformer):
        raise HidekitError(f"{name!r} is a {type(vit).__name__}, not timm's VisionTransformer.")
    return vit


def _from_transformers(described: dict[str, Any], size: int) -> VisionTransformer:
    kind: Any = described.get("model_type")
    check_choice("model_type", kind, ("vit", "vit_mae", "dinov2", "clip", "clip_vision_model"))
    dinov2, clip = kind == "dinov2", kind.startswith("clip")
    if clip:
        described = _CLIP | described.get("vision_config", described)
    act = described.get("hidden_act", "gelu")
    check_choice("hidden_act", act, ("gelu", "quick_gelu"))
    needed = [*_SHAPE, "mlp_ratio" if dinov2 else "intermediate_size"]
    if missing := [key for key in needed if not isinstance(described.get(key), int | float)]:
        raise HidekitError(f"The checkpoint's config.json gives no number for {listing(missing)}.")
    width = described["hidden_size"]
    return VisionTransformer(
        img_size=size,
        num_classes=0,
        patch_size=described["patch_size"],
        embed_dim=width,
        depth=described["num_hidden_layers"],
        num_heads=described["num_attention_heads"],
        mlp_ratio=described["mlp_ratio"] if dinov2 else described["intermediate_size"] / width,
        qkv_bias=described.get("qkv_bias", True),
        init_values=1.0 if dinov2 else None,
        pre_norm=clip,
        act_layer=act if act != "gelu" else None,
        norm_layer=partial(nn.LayerNorm, eps=described["layer_norm_eps"]),
        weight_init="skip",
    )


def _from_shapes(state: State, size: int) -> VisionTransformer:
    """A bare file is a standard ViT, whose heads are 64 wide; its tensors tell the rest."""
    needed = (_PATCHES, "blocks.0.mlp.fc1.weight", "pos_embed")
    if missing := [key for key in needed if key not in state]:
        raise HidekitError(f"The checkpoint lacks {listing(missing)}; it has {listing(state, 3)}.")
    width, _, patch, _ = state[_PATCHES].shape
    if width % 64 or width > 1024:
        raise HidekitError(
            f"A checkpoint of width {width} does not tell its number of heads; "
            "set architecture to its timm name."
        )
    positions = state["pos_embed"].shape[1]
    only_patches_placed = "mask_token" not in state and math.isqrt(positions) ** 2 == positions
    registers = state["register_tokens"].shape[1] if "register_tokens" in state else 0  # DINOv2's.
    return VisionTransformer(
        img_size=size,
        num_classes=0,
        patch_size=patch,
        embed_dim=width,
        depth=1 + max(int(key.split(".")[1]) for key in state if key.startswith("blocks.")),
        num_heads=width // 64,
        mlp_ratio=len(state["blocks.0.mlp.fc1.weight"]) / width,
        init_values=1.0 if any(".ls1." in key for key in state) else None,
        reg_tokens=registers,
        no_embed_class=only_patches_placed or registers > 0,
        # In MAE's fine-tuned models and in timm, this norm follows the mean of the patches.
        global_pool="avg" if "fc_norm.weight" in state else "token",
        weight_init="skip",
    )


def _check_matched(weights: Weights, state: State, wanted: State) -> None:
    faults = {
        "lacks": [key for key in wanted if key not in state],
        "has no place for": [key for key in state if key not in wanted],
        "has the wrong shape for": [
            f"{key} ({list(state[key].shape)}, not {list(value.shape)})"
            for key, value in wanted.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    if found := [f"{fault} {listing(keys)}" for fault, keys in faults.items() if keys]:
        raise HidekitError(f"The checkpoint {weights.file} {'; it '.join(found)}.")
