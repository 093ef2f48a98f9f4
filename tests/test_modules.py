"""Each per-task module against a ViT whose own weights were changed to match."""

import pytest
import torch
import torch.nn.functional as F
from helpers import MODULES, tiny_vit

import hidekit
from hidekit import HidekitError, probes
from hidekit.backbone import modules
from hidekit.backbone.vit import Backbone
from hidekit.core.hardware import generator
from hidekit.runs.config import configure

PIXELS = torch.randint(256, (4, 3, 16, 16), generator=generator("pixels"))
every_module = pytest.mark.parametrize("kind", MODULES)


def backbone():
    return Backbone(tiny_vit(), ((0.5,) * 3, (0.5,) * 3))


def start(kind):
    return modules.start(configure(module=kind, prompt_blocks=2, rank=3), 32, generator(0))


def moved(kind, seed=0):
    return start(kind) + 0.2 * torch.randn(start(kind).shape, generator=generator(seed))


@pytest.mark.parametrize("kind", ["lora", "adapter", "film"])
def test_a_module_starts_as_the_identity_and_can_leave_it(kind):
    vit, module = backbone(), start(kind).requires_grad_()
    features = modules.instructed(vit, kind, PIXELS, module[None])
    assert torch.equal(features, vit(PIXELS))
    features[:, 0].sum().backward()
    assert (module.grad[:, 1::2].flatten(2).abs().amax(2) > 0).all()


@every_module
@torch.no_grad()
def test_a_module_computes_what_timm_does_with_it_built_in(kind):
    vit, module = tiny_vit(), moved(kind)
    for block, own in zip(vit.blocks, module, strict=False):
        if kind == "lora":
            block.attn.qkv.weight[32:] += torch.cat([own[1].T @ own[0], own[3].T @ own[2]])
        if kind == "film":
            for norm, (scale, shift) in ((block.norm1, own[:2, 0]), (block.norm2, own[2:, 0])):
                norm.weight *= 1 + scale
                norm.bias.copy_(norm.bias * (1 + scale) + shift)
    x = vit._pos_embed(vit.patch_embed(PIXELS / 127.5 - 1))
    if kind == "input":
        x = torch.cat([x[:, :1], module[0].expand(4, -1, -1), x[:, 1:]], dim=1)
    for index, block in enumerate(vit.blocks):
        middle, x = x + block.ls1(block.attn(block.norm1(x))), block(x)
        if kind == "adapter" and index < 2:
            x = x + F.linear(F.layer_norm(middle, [32]), module[index, 0]).relu() @ module[index, 1]
    found = modules.instructed(backbone(), kind, PIXELS, module[None])
    torch.testing.assert_close(found, vit.norm(x)[:, 0], atol=2e-5, rtol=0)


@every_module
def test_a_batch_may_mix_tasks(kind):
    vit, own = backbone(), torch.stack([moved(kind, seed) for seed in (0, 1, 2, 0)])
    alone = [modules.instructed(vit, kind, PIXELS[[i]], own[[i]]) for i in range(4)]
    together = modules.instructed(vit, kind, PIXELS, own)
    torch.testing.assert_close(together, torch.cat(alone), atol=2e-5, rtol=0)


@every_module
def test_readouts_probes_and_the_panel_serve_every_module(trained, forbid_backbone, kind):
    run = trained.vary(module=kind)
    assert probes.decomposition(run)["correct"] == pytest.approx(run.faa)
    assert 0 < probes.cka_by_block(run, 6)["cka"].min() < 1
    assert probes.module_cost(run)["parameters"] == run._model.prompts[0].numel()
    assert [m.shape for m in probes.inspect_image(run, 0).attention.values()] == [(4, 4)] * 2
    if kind == "input":
        assert probes.prompt_attention(run)["mass"].between(0, 1, "neither").sum() == 3 * 3 * 2
    else:
        with pytest.raises(HidekitError, match="adds no tokens"):
            probes.prompt_attention(run)
    run.fill_bank()
    forbid_backbone()
    panel = hidekit.widgets.AblationPanel(trained)
    panel.controls["module"].value, panel.controls["tap"].value = kind, False
    assert panel.record["accuracy"] == run.vary(head="trained").accuracy


@every_module
def test_a_setting_that_a_module_ignores_starts_no_training(kind):
    ignored = {"rank": 2} if kind in ("input", "film") else {"prompt_length": 2}
    assert configure(module=kind, **ignored).key() == configure(module=kind).key()
    assert configure(module=kind).key() != configure().key()
    assert configure(method="l2p", module=kind).key() == configure(method="l2p").key()
