import math
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import python
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist, squareform
from scipy.stats import ortho_group
from sklearn.metrics import confusion_matrix

import hidekit
from hidekit import HidekitError, probes
from hidekit.probes import embedding
from hidekit.probes.hierarchy import CAUSES

every_cka = pytest.mark.parametrize(
    "options",
    [{"kernel": k, "unbiased": u} for k in ("linear", "rbf") for u in (False, True)],
    ids=str,
)


def pair(n=60, width=8, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, width)) + 3
    return x, np.tanh(x @ random.normal(size=(width, 5)) / 9) + 0.1 * random.normal(size=(n, 5))


def reference_cka(x, y, kernel, unbiased):
    """The textbook form, on whole kernel matrices in float64."""
    n, grams = len(x), []
    for a in (x, y):
        d = pdist(a)
        grams.append(
            a @ a.T if kernel == "linear" else np.exp(-(squareform(d / np.median(d)) ** 2) / 2)
        )

    def hsic(a, b):
        if not unbiased:
            centring = np.eye(n) - 1 / n
            return np.trace(a @ centring @ b @ centring)
        a, b = a - np.diag(a.diagonal()), b - np.diag(b.diagonal())
        return np.trace(a @ b) + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * (a @ b).sum() / (n - 2)

    return hsic(*grams) / np.sqrt(hsic(grams[0], grams[0]) * hsic(grams[1], grams[1]))


@every_cka
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("width", [8, 100])
def test_cka_matches_a_float64_reference_at_any_scale(options, scale, width):
    x, y = pair(width=width)
    ours = probes.cka(torch.tensor(scale * x).float(), np.float32(y), batch_size=17, **options)
    assert ours == pytest.approx(reference_cka(x, y, **options), abs=1e-6)


@every_cka
@given(st.integers(0, 1000), st.integers(1, 70))
def test_cka_is_one_for_a_rotated_copy(options, seed, batch_size):
    x, _ = pair(n=30, seed=seed)
    rotated = 7 * x @ ortho_group.rvs(8, random_state=seed) - 100
    assert probes.cka(x, rotated, batch_size=batch_size, **options) == pytest.approx(1)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_cka_never_holds_a_whole_kernel_matrix(kernel):
    x, y = pair(n=6000)
    tracemalloc.start()
    probes.cka(x, y, kernel=kernel, batch_size=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000**2 * 8 / 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: probes.cka(x, y[1:]), "x has 60, y has 59"),
        (lambda x, y: probes.cka(x[:3], y[:3], unbiased=True), "at least 4"),
        (lambda x, y: probes.cka(x, y * 0), "y is the same for every image"),
        (lambda x, y: probes.cka(x * np.nan, y), "not finite"),
        (lambda x, y: probes.cka(x, y, kernel="poly"), "linear, rbf"),
        (lambda x, y: probes.embed(x[:9]), "at least 10"),
        (lambda x, y: probes.embed(x * 0, "umap"), "at least 10 distinct points, not 1"),
        (lambda x, y: probes.separation(x, [0] * 60), "at least 2 classes"),
        (lambda x, y: probes.prefix_mass(x), "images, heads, tokens"),
        (lambda x, y: probes.decompose(x, y, y, [7] * 60, [0] * 5), "labels must be whole"),
    ],
)
def test_bad_arrays_are_named(call, message):
    with pytest.raises(HidekitError, match=message):
        call(*pair())


def test_cka_of_a_run(trained):
    by_task, by_block = probes.cka_by_task(trained), probes.cka_by_block(trained, kernel="rbf")
    model, test = trained._model, trained._stream.test
    images = test.select(test.tasks == 2).images
    own = model.bank.instructed(images, model.prompts, torch.full([24], 2))
    features = (f.double().numpy() for f in (model.bank.uninstructed(images), own))
    assert by_task["cka"][2] == pytest.approx(reference_cka(*features, "linear", False))
    assert len(by_block) == 3 * 3
    assert by_block["cka"].between(0, 1, inclusive="neither").all()


def test_task_identity_of_a_run_and_of_arrays(trained):
    table = probes.predictions(trained)
    expected = confusion_matrix(table["task"], table["routed"])
    assert probes.task_confusion(trained).to_numpy().tolist() == expected.tolist()
    assert probes.task_confusion(table["task"], table["routed"]).equals(
        probes.task_confusion(trained)
    )
    curve = probes.task_identity(trained)["task_accuracy"].tolist()
    assert (curve[0], curve[-1]) == (100, pytest.approx(100 * expected.trace() / 72))
    stages = probes.task_identity([[0, 0], [0, 1, 1, 1]], [[0, 0], [0, 0, 1, 1]])
    assert stages["task_accuracy"].tolist() == [100, 75]


@pytest.mark.parametrize("method", ["tsne", "umap"])
def test_embeddings_keep_clusters_and_are_seeded_and_cached(method, monkeypatch):
    labels = np.repeat([0, 1, 2], 12)
    points = 10 * np.eye(3, 6)[labels] + np.random.default_rng(0).normal(size=(36, 6))
    first = probes.embed(points, method)
    nearest = (squareform(pdist(first)) + np.diag([np.inf] * 36)).argmin(1)
    assert (labels[nearest] == labels).all()
    assert not np.array_equal(probes.embed(points, method, seed=1), first)
    embedding._cache.clear()
    assert np.array_equal(probes.embed(points, method), first)
    monkeypatch.setattr(embedding, f"_{method}", None)
    assert np.array_equal(probes.embed(points, method), first)


def test_umap_leaves_torchs_thread_count_alone():
    script = """
import numpy, torch, hidekit
print(torch.get_num_threads())
hidekit.probes.embed(numpy.random.default_rng(0).random((30, 5)), "umap")
print(torch.get_num_threads())
"""
    # A new process, since only the first UMAP changes it.
    assert python("-c", script, env={"OMP_NUM_THREADS": "1"}).stdout.split() == ["1", "1"]


def test_separation_tells_apart_from_mixed():
    points = np.repeat(np.eye(2), 2, axis=0)
    assert probes.separation(points, list("aabb")) == pytest.approx(1)
    assert probes.separation(points, list("abab")) == pytest.approx(-0.5)


def test_embeddings_of_a_run_follow_the_prompt(trained):
    def score(prompt):
        return probes.embeddings(trained, 2, prompt=prompt)["separation"].iloc[-1]

    assert score("own") == score(2)
    assert len({score("none"), score("own"), score(1)}) == 3
    frame = probes.embeddings(trained, 2, prompt="routed")
    plain, routed = (rows["class"].tolist() for _, rows in frame.groupby("features"))
    assert plain == routed == [trained.classes[2]] * 12 + [trained.classes[3]] * 12
    with pytest.raises(HidekitError, match="choose from: 1 to 3"):
        probes.embeddings(trained, 0)
    with pytest.raises(HidekitError, match="choose from: none, own, routed"):
        probes.embeddings(trained.vary(method="ncm"), prompt=2)


def test_attention_on_a_worked_example():
    weights = np.full((1, 2, 5, 7), 1 / 7)  # 2 prefix rows, the class token and 2 by 2 patches.
    weights[0, 0, 0] = [0.5, 0.2, 0, 0.3, 0, 0, 0]
    assert probes.prefix_mass(weights)[0] == pytest.approx([(0.7 + 4 * 2 / 7) / 5, 2 / 7])
    np.testing.assert_allclose(probes.class_token_map(weights)[0] - 1 / 14, [[0.15, 0], [0, 0]])


def test_probing_leaves_logits_unchanged(trained):
    run, test = hidekit.load(trained.folder), trained._stream.test
    before = run._model.bank.backbone(hidekit.data.pixels.stack(test.images, 16))
    logits = run.logits(run.config.data)
    mass = probes.prompt_attention(run)
    probes.inspect_image(run, 0)
    assert len(mass) == 3 * 2 * 2
    assert mass["mass"].between(0, 1, inclusive="neither").all()
    assert mass["uniform"][0] == 5 / 22
    assert torch.equal(run._model.bank.backbone(hidekit.data.pixels.stack(test.images, 16)), before)
    assert torch.equal(run.logits(run.config.data), logits)


def test_an_inspected_image_agrees_with_the_prediction(trained):
    table = probes.predictions(trained)
    for image, row in table.iloc[::7].iterrows():
        seen = probes.inspect_image(trained, image, block=1)
        assert [seen.label, seen.task, seen.predicted, seen.routed] == row.tolist()
        assert seen.task_probabilities["probability"].sum() == pytest.approx(1)
        plain, prompted = seen.attention.values()
        assert plain.shape == (4, 4)
        assert plain.sum() > prompted.sum(), "in the first block a prefix can only take attention"


def test_the_decomposition_on_a_worked_example():
    """Class 0 five times: right; wrong in each of the three ways; right despite its routing."""
    routing = np.log([[0.8, 0.2], [0.2, 0.8], [0.8, 0.2], [0.8, 0.2], [0.2, 0.8]])
    own = np.log([[0.3, 0.1, 0.3, 0.3]] * 5)
    routed = np.log(0.1 + 0.6 * np.eye(4)[[0, 2, 1, 3, 0]])
    result = probes.decompose(routing, own, routed, [0] * 5, [0, 0, 1, 1])
    h_tii, h_tap = -math.log(0.8**3 * 0.2**2) / 5, -math.log(0.7**2 * 0.1**3) / 5
    expected = {"H_WTP": -math.log(0.75), "H_TII": h_tii, "H_TAP": h_tap, "bound": h_tap}
    expected |= dict.fromkeys(CAUSES, 20) | {"correct": 40, "correct despite the wrong task": 20}
    assert result.to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("change", [{}, {"router": "keys", "head": "trained"}, {"router": "true"}])
def test_the_decomposition_accounts_for_every_image(trained, change):
    run = trained.vary(**change)
    result = probes.decomposition(run)
    assert result["correct"] == pytest.approx(run.faa)
    assert result[[*CAUSES, "correct"]].sum() == pytest.approx(100)
    misrouted = result["wrong task"] + result["correct despite the wrong task"]
    assert misrouted == pytest.approx(100 - run.record["task_accuracy"])
    assert np.isfinite(result).all()
