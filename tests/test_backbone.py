import json
import os

import pytest
import timm
import torch
import transformers
from helpers import tiny_vit, write_backbone
from safetensors.torch import load_file, save_file

from hidekit import HidekitError
from hidekit.backbone.loading import load_vit
from hidekit.backbone.vit import Backbone, Trace, tracing
from hidekit.backbone.weights import find_weights
from hidekit.core import hardware, progress

UNSCALED = (0.0,) * 3, (1.0,) * 3


def pixels(count=3, size=16):
    return torch.randint(0, 256, (count, 3, size, size), generator=hardware.generator("pixels"))


def prefixes(count=3, blocks=2):
    return torch.randn(count, blocks, 2, 5, 32, generator=hardware.generator("prefix"))


def loaded(path, size=16, architecture=None):
    return Backbone(load_vit(find_weights(str(path), architecture), size)[0], UNSCALED)


def close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"global_pool": "avg"},
        {"reg_tokens": 2, "no_embed_class": True},
        {"qk_norm": True, "pre_norm": True},
        {"class_token": False, "global_pool": "map"},
        {"architecture": "deit_tiny_distilled_patch16_224"},
        {"architecture": "vit_base_patch16_rpn_224", "embed_dim": 48},
    ],
    ids=str,
)
def test_features_equal_timms(tmp_path, changes):
    ours = loaded(write_backbone(tmp_path, **changes))
    close(ours(pixels()), tiny_vit(**changes)(pixels() / 255))


def test_another_input_size_equals_timms_resizing(tmp_path):
    theirs = tiny_vit(dynamic_img_size=True)
    close(loaded(write_backbone(tmp_path), 24)(pixels(size=24)), theirs(pixels(size=24) / 255))
    with pytest.raises(HidekitError, match=r"patch size, 4; choose from: 16, 20"):
        loaded(tmp_path, 18)


@pytest.mark.parametrize("family", ["ViTModel", "ViTForImageClassification", "Dinov2Model"])
def test_features_equal_those_of_transformers(tmp_path, family):
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = kind(kind.config_class(image_size=16, patch_size=4, **shape)).eval()
    for tensor in theirs.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    theirs.save_pretrained(tmp_path)
    expected = theirs.base_model(pixels() / 255).last_hidden_state[:, 0]
    close(loaded(tmp_path)(pixels()), expected)


def test_the_hubs_dinov2_equals_transformers_at_its_own_size(dinov2):
    theirs = transformers.AutoModel.from_pretrained(dinov2.file.parent).eval()
    vit, (mean, std) = load_vit(dinov2, 518)
    assert mean == pytest.approx([0.485, 0.456, 0.406])
    image = pixels(1, 518)
    scaled = (image / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    with torch.no_grad():
        close(Backbone(vit, (mean, std))(image), theirs(scaled).pooler_output, 5e-4)


@pytest.mark.skipif("HIDEKIT_TEST_LARGE" not in os.environ, reason="set HIDEKIT_TEST_LARGE: 700 MB")
@pytest.mark.parametrize("name", ["sup-21k", "google/vit-base-patch16-224"])
def test_the_hubs_vit_b_equals_transformers(name):
    weights = find_weights(name)
    theirs = transformers.AutoModel.from_pretrained(weights.file.parent).eval()
    image = pixels(1, 224)
    with torch.no_grad():
        expected = theirs(image / 127.5 - 1).last_hidden_state[:, 0]
    close(Backbone(*load_vit(weights, 224))(image), expected, 1e-4)


def by_hand(vit, image, prefix, at_input):
    """One image through prefix-tuned attention, a head at a time."""
    x = vit._pos_embed(vit.patch_embed(image[None] / 255))[0]
    for index, block in enumerate(vit.blocks):
        attn, normed = block.attn, block.norm1(x)
        q, k, v = attn.qkv(normed).chunk(3, dim=1)
        if index < len(prefix):
            keys, values = prefix[index]
            if at_input:
                keys, values = attn.qkv(keys).chunk(3, 1)[1], attn.qkv(values).chunk(3, 1)[2]
            k, v = torch.cat([keys, k]), torch.cat([values, v])
        heads = zip(q.chunk(2, 1), k.chunk(2, 1), v.chunk(2, 1), strict=True)
        mixed = torch.cat([(a @ b.T / 16**0.5).softmax(1) @ c for a, b, c in heads], dim=1)
        x = x + block.ls1(attn.proj(mixed))
        x = x + block.ls2(block.mlp(block.norm2(x)))
    return vit.norm(x)[0]


@pytest.mark.parametrize("at_input", [False, True])
@pytest.mark.parametrize("blocks", [2, 3])
def test_each_image_gets_its_own_prefix_and_gradient(at_input, blocks):
    prefix = prefixes(blocks=blocks).requires_grad_()
    backbone = Backbone(tiny_vit(), UNSCALED, prefix_input=at_input)
    ours = backbone(pixels(), prefix)
    pairs = zip(pixels(), prefix, strict=True)
    theirs = torch.stack([by_hand(tiny_vit(), *pair, at_input) for pair in pairs])
    close(ours, theirs)
    close(*(torch.autograd.grad(out[:, 0].sum(), prefix)[0] for out in (ours, theirs)))
    assert (ours - backbone(pixels())).abs().max() > 0.01
    assert not any(tensor.requires_grad for tensor in backbone.parameters())


def test_traced_attention_is_what_the_fused_kernel_applies(monkeypatch):
    fused, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(q, k, v):
        calls.append((v, fused(q, k, v)))
        return calls[-1][1]

    backbone, trace = Backbone(tiny_vit(), UNSCALED), Trace()
    untraced = backbone(pixels(), prefixes())
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    with progress.setting(tracing, trace):
        assert torch.equal(backbone(pixels(), prefixes()), untraced)
    assert [w.shape[-1] for w in trace.attention.values()] == [22, 22, 17]
    for weights, (values, mixed) in zip(trace.attention.values(), calls, strict=True):
        close((weights @ values)[:, :, : mixed.shape[2]], mixed)


def test_dropping_patches_keeps_the_class_token():
    backbone = Backbone(tiny_vit(), UNSCALED)
    tokens = backbone.draw_tokens(3, 0.5, hardware.generator(0))
    assert tokens.shape == (3, 9)
    assert (tokens[:, 0] == 0).all()
    assert all(len(row.unique()) == 9 for row in tokens)
    every = backbone.draw_tokens(3, 0.999, hardware.generator(0))
    close(backbone(pixels(), tokens=every), backbone(pixels()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("blocks.1.mlp.fc2.bias"), r"lacks blocks\.1\.mlp\.fc2\.bias"),
        (lambda state: state.update(extra=torch.zeros(1)), "no place for extra"),
        (lambda state: state.update({"norm.bias": torch.zeros(3)}), r"wrong shape for norm\.bias"),
    ],
)
def test_every_tensor_must_be_matched(tmp_path, damage, message):
    file = write_backbone(tmp_path) / "model.safetensors"
    state = {key: tensor.clone() for key, tensor in load_file(file).items()}
    damage(state)
    save_file(state, file)
    with pytest.raises(HidekitError, match=message):
        loaded(tmp_path)


def test_an_incomplete_description_is_named(tmp_path):
    described = {"model_type": "vit", "hidden_size": 32}
    (write_backbone(tmp_path) / "config.json").write_text(json.dumps(described), "utf-8-sig")
    with pytest.raises(HidekitError, match="gives no number for patch_size, num_hidden_layers"):
        loaded(tmp_path)


def test_a_bare_pytorch_file_loads_from_its_shapes(tmp_path):
    vit = tiny_vit(embed_dim=128)
    torch.save({"model": {f"module.{k}": v for k, v in vit.state_dict().items()}}, "vit.pth")
    close(loaded(tmp_path / "vit.pth")(pixels()), vit(pixels() / 255))


def test_a_timm_name_loads_its_published_weights(tmp_path, monkeypatch):
    theirs, asked = timm.create_model("vit_tiny_patch16_224").eval(), []
    save_file(theirs.state_dict(), tmp_path / "published.safetensors")

    def download(repo, filename, **_):
        asked.append(repo)
        return tmp_path / "published.safetensors"

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    image = pixels(1, 224)
    expected = theirs.forward_head(theirs.forward_features(image / 255), pre_logits=True)
    close(loaded("vit_tiny_patch16_224.augreg_in21k", 224)(image), expected)
    assert asked == ["timm/vit_tiny_patch16_224.augreg_in21k"]


def test_files_that_are_not_checkpoints_are_named(tmp_path):
    torch.save({"cls_token": json.JSONDecoder}, "object.pth")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0")
    (tmp_path / "text.pth").write_text("<html>Not found</html>")
    causes = {"cut.safetensors": "is not an intact", "text.pth": "is not an intact"}
    for name, cause in (causes | {"object.pth": "also holds json.decoder.JSONDecoder"}).items():
        with pytest.raises(HidekitError, match=f"{name} {cause}"):
            loaded(tmp_path / name)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_the_best_device_is_chosen(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert hardware.choose_device().type == expected


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_bf16_is_chosen_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert hardware.choose_precision("auto", torch.device("cpu")) == expected
