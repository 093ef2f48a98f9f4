"""Reading a backbone's tensors, under timm's names, from the formats that are published."""

import argparse
import math
import pickle
import re
import zipfile
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from hidekit.core.errors import HidekitError, listing
from hidekit.core.tensors import State

_CONTAINERS = ("teacher", "state_dict", "model_state_dict", "model")
_WRAPPERS = re.compile(r"^((_orig_mod|module|model)\.)+")  # torch.compile, DDP and Lightning.
# Beside the first of these that a checkpoint has, all else is dropped.
_ENCODERS = ("teacher.backbone.", "backbone.", "base_encoder.", "vision_model.")
_CHUNKED = re.compile(r"^blocks\.\d+\.(?=\d+\.)")  # DINOv2 trains with blocks.<chunk>.<block>.
_FROM_TRANSFORMERS = {
    r"^(vit|dinov2)\.": "",
    # CLIP's vision tower.
    r"^embeddings\.class_embedding": "cls_token",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^embeddings\.patch_embedding\.": "patch_embed.proj.",
    r"^pre_layrnorm\.": "norm_pre.",
    r"^post_layernorm\.": "norm.",
    r"\.layer_norm(\d)\.": r".norm\1.",
    r"\.self_attn\.q_proj\.": ".attn.query.",
    r"\.self_attn\.k_proj\.": ".attn.key.",
    r"\.self_attn\.v_proj\.": ".attn.value.",
    r"\.self_attn\.out_proj\.": ".attn.proj.",
    # ViT and DINOv2.
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^encoder\.layers?\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}


def read_state(file: Path) -> State:
    """The backbone's tensors. No format may run code."""
    try:
        if file.suffix == ".npz":
            return _flax(file)
        state = _unwrapped(load_file(file) if file.suffix == ".safetensors" else _pytorch(file))
    except (
        SafetensorError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        RuntimeError,
        EOFError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
    ) as error:
        lacking = f" ({error.args[0]})" if file.suffix == ".npz" else ""
        raise HidekitError(
            f"{file} is not an intact safetensors file, Flax .npz of a ViT{lacking}, "
            "or PyTorch file of plain tensors."
        ) from error
    if any("encoder.layer" in key for key in state):
        return _rename(state)
    return {_CHUNKED.sub("blocks.", key): value for key, value in state.items()}


def _pytorch(file: Path) -> State:
    with torch.serialization.safe_globals(_plain_data()):
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            if obstacles := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                raise HidekitError(
                    f"{file} also holds {listing(sorted(obstacles))}, which cannot be read without "
                    "running code. If you trust it, load it and save its state dict alone."
                ) from error
            raise
    state = next((saved[name] for name in _CONTAINERS if name in saved), saved)
    if tensors := {key: value for key, value in state.items() if isinstance(value, Tensor)}:
        return tensors
    return state  # They lie deeper. timm knows some such layouts, and a message names the rest.


def _plain_data() -> list[Any]:
    """What training saves beside the weights: arguments, scores and paths. None can run code."""
    numbers = [type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efdSU"]
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    allowed = [argparse.Namespace, np.dtype, np.ndarray, *numbers, scalar, array]
    allowed += [  # As NumPy 1 names them.
        (scalar, "numpy.core.multiarray.scalar"),
        (array, "numpy.core.multiarray._reconstruct"),
    ]
    for module in ("pathlib", "pathlib._local"):  # The latter is Python 3.13's.
        for kind in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"):
            allowed.append((PurePath, f"{module}.{kind}"))
    return allowed


def _unwrapped(saved: State) -> State:
    state = {_WRAPPERS.sub("", key): value for key, value in saved.items()}
    for encoder in _ENCODERS:
        if inner := {k.removeprefix(encoder): v for k, v in state.items() if k.startswith(encoder)}:
            return _unwrapped(inner)
    if any(key.startswith(("decoder_", "decoder.")) for key in state):  # MAE's, with its token.
        return {k: v for k, v in state.items() if not k.startswith(("decoder", "mask_token"))}
    return state


def _flax(file: Path) -> State:
    """Google's format. timm converts it, given a model of the right shape."""
    with np.load(file) as saved:
        names = {name.removeprefix("opt/target/"): name for name in saved}
        patch, _, _, width = saved[names["embedding/kernel"]].shape
        positions = saved[names["Transformer/posembed_input/pos_embedding"]].shape[1]
        hidden = len(saved[names["Transformer/encoderblock_0/MlpBlock_3/Dense_0/bias"]])
    vit = VisionTransformer(
        img_size=patch * math.isqrt(positions - 1),
        patch_size=patch,
        num_classes=0,
        embed_dim=width,
        depth=len(set(re.findall(r"encoderblock_\d+", " ".join(names)))),
        num_heads=1,  # It does not affect the tensors' shapes.
        mlp_ratio=hidden / width,
    )
    vit.load_pretrained(str(file))
    return vit.state_dict()


def _rename(state: State) -> State:
    """timm's names for transformers' tensors, with query, key and value fused."""
    renamed = {}
    for key, value in state.items():
        for pattern, replacement in _FROM_TRANSFORMERS.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    for key in {"cls_token", "pos_embed"}.intersection(renamed):  # CLIP's lack the leading axes.
        renamed[key] = renamed[key].reshape(1, -1, renamed[key].shape[-1])
    for query in [key for key in renamed if ".attn.query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if missing := [part for part in parts if part not in renamed]:
            raise HidekitError(f"The checkpoint lacks {listing(missing)}.")
        renamed[query.replace("query", "qkv")] = torch.cat([renamed.pop(part) for part in parts])
    return renamed
