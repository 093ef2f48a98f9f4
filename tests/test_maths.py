"""Losses, statistics and heads against worked examples and scikit-learn."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.covariance import ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier

import hidekit
from hidekit.core.hardware import generator
from hidekit.methods.alignment import _gradients, align
from hidekit.methods.hide.tii import learn_key
from hidekit.methods.hide.wtp import cr_code, cr_paper, ensemble
from hidekit.methods.layers import Layers, Linear
from hidekit.methods.ranpac import solve_ridge
from hidekit.methods.statistics import JITTER, Mixtures, summarise
from hidekit.runs.config import configure

CPU = torch.device("cpu")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=generator(seed))


def test_the_papers_cr_is_equation_9():
    features, means = normal(3, 4), normal(2, 4, seed=1)
    expected = 0
    for h in features:
        below = sum(math.exp(h @ other / 0.8) for other in [*features, *means])
        expected += sum(math.log(math.exp(h @ mean / 0.8) / below) for mean in means) / 2
    assert cr_paper(features, means, 0.8) == pytest.approx(expected, rel=1e-5)
    assert cr_paper(features, means[:0], 0.8) == 0


def test_the_codes_cr_on_a_worked_example():
    features, means = torch.tensor([[0.0, 2.0]]), torch.tensor([[1.0, 1.0]])  # MMᵀ = [2 2; 2 4]
    expected = (math.log(2) + math.log(1 + math.exp(-2 / 0.5))) / 2
    assert cr_code(features, means, 0.5) == pytest.approx(expected)


@pytest.mark.parametrize("cr", [cr_paper, cr_code])
def test_cr_is_finite_for_large_features(cr):
    features = (100 * normal(4, 8)).requires_grad_()
    loss = cr(features, 100 * normal(3, 8, seed=1), 0.8)
    assert loss.isfinite()
    assert torch.autograd.grad(loss, features)[0].isfinite().all()


@pytest.mark.parametrize(("kind", "expected"), [("sum", 9.6), ("mean", 9.3), ("none", 10)])
def test_the_ensemble_on_a_worked_example(kind, expected):
    own, earlier = torch.tensor(10.0), [torch.tensor(2.0), torch.tensor(4.0)]
    assert ensemble(own, earlier, kind, 0.1) == pytest.approx(expected)
    assert ensemble(own, [], kind, 0.1) == 10


def test_a_new_prompt_starts_as_a_copy_of_the_last(trained):
    whole = trained._model
    kept = {k: v for k, v in whole.kept.items() if not k.startswith("learned.2")}
    model = type(whole)(trained.config.replace(lr=1e-20), whole.bank, kept, whole.task_sizes)
    before = model.learned[1].own.clone()
    assert model.old_means.shape == (4, 32)
    new = model.wtp(trained._stream.task(2)).prompt
    torch.testing.assert_close(new, ensemble(before, [t.own for t in model.learned], "mean", 0.1))
    assert torch.equal(model.learned[1].own, before)


@pytest.mark.parametrize(
    "change",
    [
        *({"ensemble": "sum"}, {"ensemble": "none"}, {"alpha": 0.5}, {"prefix": "input"}),
        *({"cr_weight": 0}, {"cr_form": "paper"}, {"cr_temperature": 8}, {"keep_patches": 0.5}),
    ],
    ids=str,
)
def test_each_training_setting_changes_the_last_prompt(trained, change):
    assert not torch.equal(trained.vary(**change)._model.prompts[-1], trained._model.prompts[-1])


@pytest.mark.parametrize("images", [3, 200])
@pytest.mark.parametrize("kind", ["covariance", "variance"])
def test_samples_have_the_classs_mean_and_covariance(kind, images):
    features = normal(images, 5) @ normal(5, 5, seed=1) + 3
    expected = np.cov(features.T)
    expected = expected if kind == "covariance" else np.diag(expected.diagonal())
    classes = Mixtures([summarise(features, kind)], CPU)
    np.testing.assert_allclose(classes.within(), expected + JITTER * np.eye(5), atol=1e-5)
    (samples,) = classes.sample(100_000, generator(0))
    np.testing.assert_allclose(samples.mean(0), features.mean(0), atol=0.05)
    np.testing.assert_allclose(np.cov(samples.T), expected, atol=0.03 * expected.max())


def test_centroids_keep_two_modes_apart_and_in_proportion():
    features = 0.1 * normal(100, 3) + torch.tensor([5.0] * 75 + [-5.0] * 25)[:, None]
    wide, lone = summarise(features, "centroids"), summarise(features[:1], "centroids")
    assert (len(wide.centres), len(lone.centres)) == (10, 1)
    samples, copies = Mixtures([wide, lone], CPU).sample(4000, generator(0))
    assert samples.abs().min() > 4
    assert (samples > 0).float().mean() == pytest.approx(0.75, abs=0.03)
    assert (copies - features[0]).abs().max() < 0.1


@pytest.mark.parametrize("hidden", [0, 16])
@pytest.mark.parametrize("norm", [0.1, 100])
def test_alignment_nears_the_bayes_classifier_at_any_norm(norm, hidden):
    centres = 1.5 * normal(4, 6) + 10
    train, test = (norm * (centres[:, None] + normal(4, 500, 6, seed=s)) for s in (1, 2))
    classes = Mixtures([summarise(rows, "covariance") for rows in train], CPU)
    config = configure("demo", align_steps=200, align_samples=32)
    head = align(classes, torch.arange(4), config, generator(0), "TAP", hidden)
    bayes = torch.cdist(test.flatten(0, 1), norm * centres).argmin(1)
    assert (head(test.flatten(0, 1)).argmax(1) == bayes).float().mean() > 0.97


def test_a_key_finds_its_tasks_direction():
    queries = normal(50, 384) + normal(384, seed=1)
    best = F.normalize(F.normalize(queries, dim=1).mean(0), dim=0)
    assert learn_key(queries, generator(0)) @ best > 0.99


def frozen(run):
    bank, stream = run._model.bank, run._stream
    train, test = (bank.uninstructed(s.images).double() for s in (stream.train, stream.test))
    return train, stream.train.labels, test, run._model.prediction(stream.test.images).logits


def test_ncm_is_the_nearest_mean_by_cosine(trained):
    train, labels, test, logits = frozen(trained.vary(method="ncm"))
    means = np.stack([train[labels == label].mean(0) for label in range(6)])
    oracle = KNeighborsClassifier(1, metric="cosine").fit(means, range(6))
    assert logits.argmax(1).tolist() == oracle.predict(test.numpy()).tolist()


def test_lda_learned_task_by_task_is_scikit_learns_on_all_tasks(trained):
    train, labels, test, logits = frozen(trained.vary(method="lda"))
    oracle = LinearDiscriminantAnalysis(
        "lsqr", covariance_estimator=ShrunkCovariance(shrinkage=0.1)
    )
    expected = oracle.fit(train.numpy(), labels.numpy()).predict_proba(test.numpy())
    np.testing.assert_allclose(logits.softmax(1), expected, atol=1e-3)


@pytest.mark.parametrize("projection", [40, 200])  # Fewer and more dimensions than images.
def test_ranpac_learned_task_by_task_is_ridge_regression_on_all_tasks(trained, projection):
    run = trained.vary(method="ranpac-frozen", projection=projection)
    train, labels, test, logits = frozen(run)
    kept = run._model.kept
    train, test = ((x @ kept["projection"].double()).relu().numpy() for x in (train, test))
    oracle = Ridge(float(kept["ridges"][-1]), fit_intercept=False).fit(train, np.eye(6)[labels])
    np.testing.assert_allclose(logits, oracle.predict(test), atol=1e-3)


@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-2, 1.0, 1e4]))
def test_ridge_through_a_factor_is_the_direct_solution(rows, columns, ridge):
    hidden, onehot = normal(rows, columns).double(), normal(rows, 2, seed=1).double()
    direct = torch.linalg.solve(hidden.T @ hidden + ridge * torch.eye(columns), hidden.T @ onehot)
    ours = solve_ridge(torch.linalg.qr(hidden).R, hidden.T @ onehot, ridge)
    torch.testing.assert_close(ours, direct, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("sizes", [(5, 3), (5, 7, 3)])
def test_alignments_gradients_are_autograds(sizes):
    torch.manual_seed(0)
    layers = [Linear(torch.randn(b, a), torch.randn(b)) for a, b in pairwise(sizes)]
    x, labels = torch.randn(6, 5), torch.arange(6) % 3
    ours = _gradients(layers, x, torch.eye(3)[labels])
    tensors = [tensor.requires_grad_() for layer in layers for tensor in layer]
    loss = torch.nn.functional.cross_entropy(Layers(layers)(x), labels)
    torch.testing.assert_close(ours, torch.autograd.grad(loss, tensors))


@pytest.mark.parametrize("kind", ["covariance", "centroids"])
def test_drawing_batches_together_gives_the_samples_of_drawing_them_in_turn(kind):
    groups = torch.randn(3, 30, 4, generator=generator(0))
    classes = Mixtures([summarise(rows, kind) for rows in groups], torch.device("cpu"))
    random = generator(1)
    in_turn = [classes.sample(5, random) for _ in range(9)]
    torch.testing.assert_close(list(classes.batches(9, 5, generator(1))), in_turn)


def test_the_released_cr_has_ten_centroids_for_each_old_class(tiny, trained):
    assert hidekit.run(**tiny, cr_form="centroids")._model.old_means.shape[0] == 6 * 10
    assert trained._model.old_means.shape[0] == 6
    assert configure("paper", recipe="released").cr_form == "centroids"
