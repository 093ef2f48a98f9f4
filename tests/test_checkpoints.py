"""The paper's backbones, through small files in their published formats."""

import argparse
import hashlib
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import tiny_vit

import hidekit
from hidekit.backbone import weights
from hidekit.backbone.bank import Bank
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


def test_dino_comes_from_timms_hub_entry(tmp_path, monkeypatch):
    asked, file = [], tmp_path / "model.safetensors"
    file.touch()
    monkeypatch.setattr(weights, "from_hub", lambda repo, *_: asked.append(repo) or file)
    assert weights.find_weights("dino-1k").description["architecture"].endswith("224.dino")
    assert asked == ["timm/vit_base_patch16_224.dino"]


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("file", ["vit.pth", "vit.npz"])
def test_a_checkpoint_runs_no_code(file):
    torch.save({"teacher": under("backbone."), "args": Marker()}, "vit.pth")
    np.savez("vit.npz", **flax() | {"cls": np.array([Marker()])})
    with pytest.raises(hidekit.HidekitError, match="not an intact"):
        assert_is_the_model(file)
    assert not Path("ran").exists()
