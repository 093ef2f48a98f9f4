"""InfLoRA's and EASE's maths."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from helpers import tiny_vit
from sklearn.decomposition import TruncatedSVD

import hidekit
from hidekit.methods import ease, inflora


@pytest.fixture(scope="module")
def branched(tiny, tmp_path_factory):
    return hidekit.run(**tiny, method="inflora", rank=3, lr=0.03, out=tmp_path_factory.mktemp("r"))


def test_a_branch_spans_the_main_inputs_that_the_memory_leaves():
    inputs = np.random.default_rng(0).normal(0, [9, 1, 7, 1, 5, 1], (200, 6))
    memory = torch.eye(6).double()[:, :1]
    moment = inputs.T @ inputs
    rows = inflora.design(torch.tensor(moment), memory, 2).numpy() * 3**0.5
    expected = TruncatedSVD(2, algorithm="arpack").fit(moment * (np.arange(6) > 0)).components_
    np.testing.assert_allclose(rows.T @ rows, expected.T @ expected, atol=1e-8)


@pytest.mark.parametrize(("threshold", "size"), [(0.5, 1), (0.8, 2), (0.9, 3), (0.99, 4)])
def test_the_memory_grows_until_it_holds_the_threshold(threshold, size):
    inputs = torch.tensor([60.0, 25, 10, 5]).double().sqrt().diag()
    memory = inflora.expand(torch.eye(4).double()[:, :1], inputs, threshold)
    torch.testing.assert_close(memory.abs(), torch.eye(4).double()[:, :size])


def test_a_new_branch_ignores_the_inputs_of_earlier_tasks(tiny, states):
    hidekit.run(**tiny, method="inflora", rank=3)
    for before, after in pairwise(states):
        for name in ("down", "up"):
            assert torch.equal(after[name][:, :-3], before[name])
        for block, down in enumerate(after["down"][:, -3:]):
            assert (down.double() @ before[f"memory.{block}"]).abs().max() < 1e-6
    assert states[-1]["up"][:, -3:].abs().amax((1, 2)).all()


def test_the_branches_are_an_update_of_timms_key_and_value_weights(branched):
    vit, model, images = tiny_vit(), branched._model, branched._stream.test.images[::9]
    for block, down, up in zip(vit.blocks, model.kept["down"], model.kept["up"], strict=True):
        block.attn.qkv.weight.data[32:] += up.T @ down
    pixels = (model.bank.pixels(images) - model.backbone.mean) / model.backbone.std
    torch.testing.assert_close(model.features(images), vit(pixels), atol=1e-4, rtol=0)
    assert (model.features(images) - model.bank.uninstructed(images)).abs().max() > 0.1


def test_an_old_prototype_is_a_mixture_of_the_classes_that_are_like_it():
    measured = [[[2.0, 0], [0, 0]], [[5, 0], [1, 2]], [[0, 3], [3, 4]]]
    whole = ease.complete(torch.tensor(measured), torch.tensor([0, 1, 1]))
    near = np.e / (np.e + 1)  # The softmax of cosines 1 and 0.
    measured[0][1] = [near * 1 + (1 - near) * 3, near * 2 + (1 - near) * 4]
    torch.testing.assert_close(whole, torch.tensor(measured).float())


def test_a_class_scores_its_own_cosine_and_a_tenth_of_the_others_mean(trained):
    model = trained.vary(method="ease")._model
    features = torch.randn(5, 3, 32, generator=torch.Generator().manual_seed(0))
    for label, prototype in enumerate(model.kept["prototypes"]):
        each = torch.cosine_similarity(features, prototype, dim=2).T.tolist()
        expected = torch.tensor(each.pop(label // 2)) + 0.1 * torch.tensor(each).mean(0)
        torch.testing.assert_close(model.score(features.flatten(1))[:, label].float(), expected)
