"""The paper's backbones, through small files in their published formats."""

import argparse
import hashlib
import io
import json
import re
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
from helpers import tiny_vit, write_backbone

import hidekit
from hidekit.backbone import weights
from hidekit.backbone.bank import Bank
from hidekit.backbone.loading import check_heads, load_vit
from hidekit.core.downloads import Published
from hidekit.runs.config import configure

PIXELS = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def model(seed=0):
    return tiny_vit(seed, embed_dim=128, num_heads=2, depth=2, init_values=None)


def under(prefix, seed=0):
    return {prefix + key: value for key, value in model(seed).state_dict().items()}


def published(name):
    head = {"head.mlp.0.weight": torch.ones(2, 2)}
    training = {
        "optimizer": {"param_groups": [{"lr": np.float64(1e-3)}]},
        "args": argparse.Namespace(arch="vit_base"),
        "epoch": 80,
    }
    moco = under("module.base_encoder.") | under("module.momentum_encoder.", 1)
    moco |= {
        "module.base_encoder.head.0.weight": torch.ones(2),
        "module.predictor.0": torch.ones(2),
    }
    ibot = {"student": under("module.backbone.", 1), "teacher": under("backbone.") | head}
    saved = {
        "ibot-21k": ibot | training,
        "ibot-1k": {"state_dict": under("") | head},
        "dino-1k": under(""),
        "moco-1k": {"state_dict": moco} | training,
        "moco, converted": {"model": under("")},
    }
    file = io.BytesIO()
    torch.save(saved[name], file)
    return file.getvalue()


def flax(prefix=""):
    """Google's layout, written from the specification: kernels are [in, out], heads apart."""
    own = {key: value.numpy() for key, value in model().state_dict().items()}
    saved = {
        "cls": own["cls_token"],
        "embedding/kernel": own["patch_embed.proj.weight"].transpose(2, 3, 1, 0),
        "embedding/bias": own["patch_embed.proj.bias"],
        "Transformer/posembed_input/pos_embedding": own["pos_embed"],
        "Transformer/encoder_norm/scale": own["norm.weight"],
        "Transformer/encoder_norm/bias": own["norm.bias"],
        "pre_logits/kernel": np.ones((128, 128)),
        "head/bias": np.ones(21),
    }
    for index in range(2):
        block = {k[9:]: v for k, v in own.items() if k.startswith(f"blocks.{index}.")}
        attention = "MultiHeadDotProductAttention_1"
        layers = {
            "LayerNorm_0/scale": block["norm1.weight"],
            "LayerNorm_0/bias": block["norm1.bias"],
            "LayerNorm_2/scale": block["norm2.weight"],
            "LayerNorm_2/bias": block["norm2.bias"],
            f"{attention}/out/kernel": block["attn.proj.weight"].T.reshape(2, 64, 128),
            f"{attention}/out/bias": block["attn.proj.bias"],
        }
        for part, name in enumerate(("query", "key", "value")):
            rows = slice(128 * part, 128 * part + 128)
            layers[f"{attention}/{name}/kernel"] = block["attn.qkv.weight"][rows].T.reshape(
                -1, 2, 64
            )
            layers[f"{attention}/{name}/bias"] = block["attn.qkv.bias"][rows].reshape(2, 64)
        for layer in range(2):
            layers[f"MlpBlock_3/Dense_{layer}/kernel"] = block[f"mlp.fc{layer + 1}.weight"].T
            layers[f"MlpBlock_3/Dense_{layer}/bias"] = block[f"mlp.fc{layer + 1}.bias"]
        saved |= {f"Transformer/encoderblock_{index}/{k}": v for k, v in layers.items()}
    return {prefix + key: value for key, value in saved.items()}


def assert_is_the_model(backbone, mean=MEAN, std=STD):
    bank = Bank(configure("demo", backbone=backbone, image_size=16, precision="fp32", device="cpu"))
    torch.testing.assert_close(
        bank.backbone(255 * PIXELS), model()((PIXELS - mean) / std), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("name", ["ibot-21k", "ibot-1k", "dino-1k", "moco-1k", "moco, converted"])
def test_a_users_file_in_a_published_format(tmp_path, name):
    (tmp_path / "file.pth.tar").write_bytes(published(name))
    assert_is_the_model(tmp_path / "file.pth.tar")


@pytest.mark.parametrize("prefix", ["", "opt/target/"])
def test_googles_npz(tmp_path, prefix):
    saved = flax(prefix)
    np.savez(tmp_path / "ViT.npz", **saved)
    assert_is_the_model(tmp_path / "ViT.npz", 0.5, 0.5)
    del saved[f"{prefix}Transformer/encoderblock_1/LayerNorm_2/bias"]
    np.savez(tmp_path / "ViT.npz", **saved)
    with pytest.raises(hidekit.HidekitError, match="encoderblock_1/LayerNorm_2/bias"):
        assert_is_the_model(tmp_path / "ViT.npz")


@pytest.mark.parametrize("name", weights.CHECKPOINTS)
def test_by_name_with_the_exact_weights_in_the_record(tiny, loopback, monkeypatch, name):
    path = "/" + Path(weights.CHECKPOINTS[name].url).name
    monkeypatch.setitem(weights.CHECKPOINTS, name, Published(loopback.url + path))
    loopback.files[path], loopback.cut_off = published(name), True
    with pytest.raises(hidekit.HidekitError, match=f"Fetch .*{path} and put it in .*{name}"):
        assert_is_the_model(name)
    loopback.cut_off = False
    assert_is_the_model(name)
    record = hidekit.run(**tiny | {"backbone": name, "method": "ncm"}).record
    assert record["sha256"]["weights"] == hashlib.sha256(loopback.files[path]).hexdigest()


@pytest.mark.parametrize(("name", "tag"), [("dino-1k", "dino"), ("augreg-21k", "augreg_in21k")])
def test_an_alias_comes_from_timms_hub_entry(tmp_path, monkeypatch, name, tag):
    asked, file = [], tmp_path / "model.safetensors"
    file.touch()
    monkeypatch.setattr(weights, "from_hub", lambda repo, *_: asked.append(repo) or file)
    assert weights.find_weights(name).tag == f"vit_base_patch16_224.{tag}"
    assert asked == [f"timm/vit_base_patch16_224.{tag}"]


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("file", "message"),
    [("vit.pth", "also holds builtins.getattr"), ("vit.npz", "not an intact")],
)
def test_a_checkpoint_runs_no_code(file, message):
    torch.save({"teacher": under("backbone."), "args": Marker()}, "vit.pth")
    np.savez("vit.npz", **flax() | {"cls": np.array([Marker()])})
    with pytest.raises(hidekit.HidekitError, match=message):
        assert_is_the_model(file)
    assert not Path("ran").exists()


def features(file, pixels=PIXELS, architecture=None):
    vit, (mean, std) = load_vit(weights.find_weights(str(file), architecture), 16)
    mean, std = torch.tensor([mean, std])[..., None, None]
    return vit.eval()((pixels - mean) / std)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("nested", [True, False])
def test_numbers_and_paths_beside_the_weights_are_passed_over(nested):
    extras = {"best": np.float32(0.9), "step": np.int64(3), "done": np.True_, "curve": np.ones(3)}
    extras |= {"out": Path("runs"), "args": argparse.Namespace(data=PureWindowsPath("C:/data"))}
    torch.save(extras | ({"model": under("")} if nested else under("")), "vit.pth")
    assert_is_the_model("vit.pth")


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize("student", [True, False])
def test_dinov2s_training_files_give_the_teacher(chunked, student):
    def side(seed, prefix=""):
        state = under("backbone.", seed) | {"backbone.mask_token": torch.zeros(1, 128)}
        state["dino_head.mlp.0.weight"] = torch.ones(2, 2)
        if chunked:  # One block in each chunk, which keeps its number there.
            state = {re.sub(r"blocks\.(\d)", r"blocks.\1.\1", k): v for k, v in state.items()}
        return {prefix + key: value for key, value in state.items()}

    both = {"model": side(1, "student.") | side(0, "teacher."), "iteration": 9}
    torch.save(both if student else {"teacher": side(0)}, "vit.pth")
    assert_is_the_model("vit.pth")


def test_dinov2s_registers_are_kept():
    vit = tiny_vit(embed_dim=64, num_heads=1, reg_tokens=4, no_embed_class=True)
    state = vit.state_dict()  # DINOv2 gives the class token a position, and the registers none.
    state["pos_embed"] = torch.cat([torch.zeros(1, 1, 64), state["pos_embed"]], dim=1)
    state["register_tokens"], state["mask_token"] = state.pop("reg_token"), torch.zeros(1, 64)
    torch.save(state, "vit.pth")
    assert_close(features("vit.pth"), vit((PIXELS - MEAN) / STD))


def test_a_bare_file_with_fc_norm_pools_its_patches():
    vit = tiny_vit(embed_dim=64, num_heads=1, global_pool="avg")
    torch.save({"model": vit.state_dict()}, "vit.pth")
    assert_close(features("vit.pth"), vit((PIXELS - MEAN) / STD))


def test_a_one_channel_vit_sees_the_images_grey(tmp_path):
    shape = {"embed_dim": 64, "num_heads": 1, "in_chans": 1}
    folder, vit = write_backbone(tmp_path / "vit", **shape), tiny_vit(**shape)
    described = json.loads((folder / "config.json").read_text())
    described["pretrained_cfg"] = {"mean": [0.3], "std": [0.2]}
    (folder / "config.json").write_text(json.dumps(described))
    grey = 0.299 * PIXELS[:, :1] + 0.587 * PIXELS[:, 1:2] + 0.114 * PIXELS[:, 2:]
    assert_close(features(folder), vit((grey - 0.3) / 0.2))
    torch.save(vit.state_dict(), "bare.pth")
    assert_close(features("bare.pth"), vit((grey - 0.449) / 0.226))


def test_a_bare_vit_s_is_asked_for_its_heads():
    vit = timm.create_model("vit_small_patch16_224", img_size=16, num_classes=0, num_heads=12)
    for block in vit.blocks:
        block.attn.qkv.weight.data *= 5  # So that attention, and the number of heads, matters.
    state = {f"module.base_encoder.{key}": value for key, value in vit.state_dict().items()}
    torch.save({"state_dict": state}, "vit.pth")
    with pytest.raises(hidekit.HidekitError, match="moco-v3-small for 12"):
        check_heads(weights.find_weights("vit.pth"))
    check_heads(weights.find_weights("vit.pth", "moco-v3-small"))
    expected = vit((PIXELS - MEAN) / STD)
    assert_close(features("vit.pth", architecture="moco-v3-small"), expected)
    six = features("vit.pth", architecture="vit_small_patch16_224.dino")
    assert (six - expected).abs().max() > 0.1
    assert_close(features("vit.pth"), six)  # As a stored run on this file was trained.
