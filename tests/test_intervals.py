"""`compare` on simulated runs of two equal methods, whose true difference is zero."""

import numpy as np
import pytest
import torch
from scipy.stats import norm, ttest_1samp

import hidekit
from hidekit import HidekitError
from hidekit.runs.comparing import LONE_RUN, METRICS, OVER_SEEDS, TWO_RUNS
from hidekit.runs.scoring import with_metrics

CLASSES, IMAGES = 6, 100
TRIALS = 300


@pytest.fixture(scope="module")
def record(trained):
    """Makes a run's record from `right` [stage, task, image], with one class in each task."""

    def make(right, seed=0, classes="abcdef", marks=True, **settings):
        step, tasks = round(1 / settings.get("interim_share", 1)), len(classes)
        accuracy = 100 * right[..., ::step].mean(2)
        accuracy[-1] = 100 * right[-1].mean(1)
        texts = [(row + ord("0")).astype(np.uint8).tobytes().decode() for row in right[-1]]
        made = {
            "config": trained.record["config"] | {"seed": seed} | settings,
            "sha256": {"test_images": "".join(sorted(classes))},
            "classes": list(classes),
            "task_sizes": [1] * tasks,
            "n_test": right[-1].size,
            "accuracy": [row[: t + 1] for t, row in enumerate(accuracy.tolist())],
            "task_confusion": (right.shape[2] * np.eye(tasks, dtype=int)).tolist(),
            "task_accuracy": 100 * right[-1].mean(),
        }
        return with_metrics(made | ({"correct": texts, "routed": texts} if marks else {}))

    return make


def simulated(record, random, seeds, spread, **settings):
    """Both sides' runs on one draw of test images.

    An image is easy or hard for every run, and more so for each method; a run's verdict on it
    never changes from stage to stage, which is the hardest case for metrics over stages. A seed
    gives the class order and, where `spread` is above 0, moves the whole run up or down.
    """
    ease = 0.5 * random.normal(size=(CLASSES, IMAGES))
    used = 3 if "classes_per_task" in settings else CLASSES
    orders = [random.permutation(CLASSES)[:used] for _ in range(8)]
    sides = []
    for side in seeds:
        liking = ease + random.normal(size=ease.shape)
        sides.append([])
        for seed in side:
            skill = liking + 0.2 * random.normal(size=ease.shape) + spread * random.normal()
            right = np.tile(skill[orders[seed]] > -0.5, (used, 1, 1))
            sides[-1].append(record(right, seed, list(map(str, orders[seed])), **settings))
    return sides


CASES = {
    "two runs": ([[0], [0]], 0, {}),
    "a fifth of the images before the last task": ([[0], [0]], 0, {"interim_share": 0.2}),
    "records without marks": ([[0], [0]], 0, {"marks": False}),
    "three seeds against one": ([[0, 1, 2], [3]], 0.4, {}),
    "one seed against two": ([[0], [0, 1]], 0.4, {}),
    "the same two seeds": ([[0, 1], [0, 1]], 0.4, {}),
    "the same three seeds": ([[0, 1, 2], [0, 1, 2]], 0.2, {}),
    "seeds that change little": ([[0, 1, 2], [0, 1, 2]], 0, {}),
    "other seeds": ([[0, 1, 2], [3, 4]], 0.4, {}),
    "seeds that choose the classes": ([[0, 1, 2], [0, 1, 2]], 0.2, {"classes_per_task": 1}),
}


@pytest.mark.parametrize("case", CASES)
def test_equal_methods_are_told_apart_at_most_7_times_in_100(record, case):
    seeds, spread, settings = CASES[case]
    random, covered = np.random.default_rng(0), dict.fromkeys(METRICS, 0)
    for _ in range(TRIALS):
        a, b = simulated(record, random, seeds, spread, **settings)
        for metric in METRICS:
            result = hidekit.compare(a, b, metric)
            covered[metric] += result["low"] <= 0 <= result["high"]
    assert min(covered.values()) >= 0.93 * TRIALS, covered


def level(record, percent, seed=0, **settings):
    """A run with so many test images that only its seed matters."""
    right = np.broadcast_to(np.arange(50_000) < 500 * percent, (2, 2, 50_000))
    return record(right, seed, **{"classes": "ab"} | settings)


def test_seeds_get_students_interval(record):
    a = [level(record, percent, seed) for seed, percent in enumerate([70, 75, 74])]
    b = [level(record, percent, seed) for seed, percent in enumerate([68, 69, 73])]
    result = hidekit.compare(a, b[::-1])
    expected = ttest_1samp([2, 6, 1], 0).confidence_interval()
    assert (result["low"], result["high"]) == pytest.approx(expected, abs=0.01)
    assert (result["seeds"], result["about"]) == (3, OVER_SEEDS)

    # Against one run, it is the interval that predicts a fourth seed: 4.303 · s · √(1 + 1/3).
    result = hidekit.compare(a, b[0])
    assert result["high"] - result["difference"] == pytest.approx(13.145, abs=0.01)
    assert (result["seeds"], result["about"]) == (1, LONE_RUN)
    assert hidekit.compare(a[0], b[0])["about"] == TWO_RUNS


def test_caa_counts_the_images_that_each_stage_scored(record):
    run = level(record, 50, interim_share=0.2)
    # Task 1 weighs 1/2 at the first stage and 1/4 at the last; task 2 weighs 1/4.
    first, last = 50 / 10_000**0.5, 50 / 50_000**0.5
    variance = (first / 2 + last / 4) ** 2 + (last / 4) ** 2
    expected = norm.ppf(0.975) * (2 * variance) ** 0.5
    assert hidekit.compare(run, run, "caa")["high"] == pytest.approx(expected, rel=1e-3)


def test_seeds_that_choose_the_classes_pair_with_the_same_seeds_only(tiny, trained):
    settings = tiny | {"classes_per_task": 2, "tasks": 2, "out": trained.folder.parent}
    a, b = ([hidekit.run(**settings, method=m, seed=s) for s in (0, 1)] for m in ("ncm", "lda"))
    assert set(a[0].classes) != set(a[1].classes)
    result = hidekit.compare(a, b)
    assert result["paired"]
    assert result["difference"] == pytest.approx((a[0].faa + a[1].faa - b[0].faa - b[1].faa) / 2)
    with pytest.raises(HidekitError, match="give both sides the same seeds"):
        hidekit.compare(a, b[0])


def test_a_run_given_twice_is_not_two_seeds(trained):
    with pytest.raises(HidekitError, match=r"different seeds, but one has seeds \[0, 0\]"):
        hidekit.compare([trained, trained], trained)


def test_summarise_takes_tensors():
    matrix = torch.tensor([[90.0, 0], [70, 50]], requires_grad=True)
    for given in (matrix, matrix.bfloat16(), [matrix[0, :1], matrix[1]], matrix.long()):
        assert hidekit.summarise(given)[["faa", "caa", "ffm"]].tolist() == [60, 75, 20]
    with pytest.raises(HidekitError, match="a row of numbers"):
        hidekit.summarise(matrix[0])
