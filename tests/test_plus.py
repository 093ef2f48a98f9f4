from typing import get_args

import numpy as np
import pytest
import torch
from helpers import write_data
from scipy.stats import multivariate_normal
from sklearn.covariance import shrunk_covariance
from sklearn.linear_model import Ridge

import hidekit
from hidekit.backbone.vit import Passes, counting
from hidekit.methods import plus
from hidekit.methods.statistics import JITTER, Mixtures, summarise
from hidekit.study import Study


def test_statistics_follow_the_drift_that_ridge_regression_finds():
    random = np.random.default_rng(0)
    before, old = random.normal(3, 2, (40, 5)), random.normal(1, 1, (30, 5))
    after = before + before @ random.normal(0, 0.3, (5, 5)) + random.normal(1, 0.1, (40, 5))
    ridge = Ridge(3 * len(before) * before.var(0).mean()).fit(before, after - before)
    matrix, shift = plus.drift(torch.tensor(before), torch.tensor(after))
    np.testing.assert_allclose(torch.tensor(old) @ matrix + shift, old + ridge.predict(old))


def test_the_scores_are_scipys_log_likelihoods():
    random = np.random.default_rng(0)
    groups = [random.normal(c, random.uniform(1, 3, 6), (n, 6)) for c, n in enumerate((3, 5, 20))]
    classes = [summarise(torch.tensor(rows).float(), "covariance") for rows in groups]
    x, own = random.normal(1, 2, (9, 6)), [np.cov(rows.T) for rows in groups]
    shared = shrunk_covariance(np.mean(own, 0) + JITTER * np.eye(6), 0.3)
    each = zip(groups, own, strict=True)
    theirs = [multivariate_normal.logpdf(x, rows.mean(0), shared + 0.4 * c) for rows, c in each]
    ours = plus.gaussians(Mixtures(classes, torch.device("cpu")), 0.4, 0.3)(torch.tensor(x))
    np.testing.assert_allclose(ours.diff(), np.diff(np.transpose(theirs)), atol=1e-4)


def test_old_classes_follow_the_latest_module_and_stay_exact_under_the_first(tiny):
    run = hidekit.run(**tiny, method="hide+", lr=0.03, routing="both")
    model, task = run._model, run._stream.task(0)
    rows = model.features(task.images)[task.labels == 0].chunk(2, dim=1)
    first, latest = (model.kept[f"{view}.0.centres"][0] for view in ("first", "latest"))
    torch.testing.assert_close(first, rows[0].mean(0))
    assert (latest - rows[1].mean(0)).norm() < (first - rows[1].mean(0)).norm()


def test_the_module_moves_towards_what_task_t_trained_by_one_over_root_t(tiny, monkeypatch):
    trained, wtp = [], plus.HiDePlus.wtp
    monkeypatch.setattr(plus.HiDePlus, "wtp", lambda *a: trained.append(wtp(*a)) or trained[-1])
    merged = hidekit.run(**tiny, method="hide+", lr=0.03)._model.learned_prompts()
    assert len(trained) == len(merged) == 3
    module = 0
    for t, (task, ours) in enumerate(zip(trained, merged, strict=True), 1):
        module = module + (task.prompt - module) / t**0.5
        torch.testing.assert_close(ours, module)


def test_a_task_starts_from_the_merged_module(tiny):
    undamped, damped = (
        hidekit.run(**tiny, method="hide+", lr=0.03, damping=d)._model.learned_prompts()
        for d in (0, 1)
    )
    torch.testing.assert_close(damped[1], undamped[:2].mean(0))
    assert not torch.allclose(damped[2], undamped.mean(0), atol=1e-3)


def test_it_trains_in_every_task_and_predicts_in_one_pass(tiny, tmp_path):
    run = hidekit.run(**tiny, method="hide+")
    assert run.config.trained_tasks is None
    unseen, passes = write_data(tmp_path / "unseen", ["yak", "zebu"]), Passes()
    token = counting.set(passes)
    images = len(run.predict(unseen, batch_size=1))
    counting.reset(token)
    assert passes.count == pytest.approx(images)


def test_its_readouts_share_one_training_and_each_changes_the_logits(tiny, monkeypatch):
    first = hidekit.run(**tiny, method="hide+", lr=0.03)
    monkeypatch.setattr(plus.HiDePlus, "wtp", lambda *_: pytest.fail("it trained again"))
    changes = [{"routing": name} for name in get_args(plus.Routing)]
    changes += [{"blend": False}, {"class_covariance": 0}]
    logits = [first.vary(**change).logits(tiny["data"]) for change in changes]
    assert len({float(each.abs().sum()) for each in logits}) == 8
    with pytest.raises(hidekit.HidekitError, match="leave blend at true"):
        first.vary(routing="both", blend=False)


def test_after_its_trained_tasks_the_module_and_the_old_classes_stay_as_they_are(tiny):
    whole, short = (hidekit.run(**tiny, method="hide+", lr=0.03, trained_tasks=n) for n in (3, 2))
    assert {row[0] for row in short.record["losses"]} == {1, 2}
    assert short.accuracy[:2] == whole.accuracy[:2]
    assert whole.vary(trained_tasks=None).folder == whole.folder != short.folder
    once = short.vary(trained_tasks=1)
    torch.testing.assert_close(*once._model.learned_prompts()[[0, -1]], atol=0, rtol=0)
    both, first = (once.vary(routing=name).logits(tiny["data"]) for name in ("both", "first"))
    torch.testing.assert_close(both, 2 * first)


def test_tasks_that_are_added_later_count_towards_the_limit(tiny, tmp_path):
    more = write_data(tmp_path / "more", ["yak", "zebu"])
    unlimited, limited = (hidekit.run(**tiny, method="hide+", trained_tasks=n) for n in (None, 3))
    assert unlimited.folder == limited.folder  # Its record has the first one's settings.
    assert unlimited.learn(more).record["losses"]
    assert not limited.learn(more).record["losses"]


def test_with_a_module_that_stays_the_identity_its_router_is_the_frozen_discriminant(tiny):
    still = hidekit.run(**tiny, method="hide+", lr=1e-20, routing="corrected")
    frozen = hidekit.run(**tiny, method="lda", shrinkage=still.config.shrinkage)
    torch.testing.assert_close(
        *(r.logits(tiny["data"]) for r in (still, frozen)), atol=1e-2, rtol=0
    )


def test_the_ingredients_gains_add_up_to_the_records_difference(tiny):
    last = hidekit.run(**tiny, method="hide+")
    first = last.vary(routing="first", class_covariance=0)
    gains = Study(**tiny).show("ingredients").data
    assert gains["difference"].sum() == pytest.approx(last.faa - first.faa)


def test_the_suite_has_three_seeds_on_its_first_stream_alone():
    runs = [cell.config for cell in Study("laptop", seed=4).cells("hide-plus")]
    seeds = {(c.data, c.tasks, c.seed) for c in runs if c.method == "hide+"}
    others = {("cifar100", 50, 4), ("fashion-mnist", 5, 4), ("pacs", 4, 4)}
    assert seeds == {("cifar100", 10, seed) for seed in (4, 5, 6)} | others


@pytest.mark.parametrize(
    "settings",
    [{"routing": routing} for routing in get_args(plus.Routing)]
    + [{"trained_tasks": tasks} for tasks in (1, 2)],
)
def test_the_cost_estimate_counts_the_passes_that_a_run_makes(tiny, tmp_path, settings):
    run = hidekit.run(**tiny, method="hide+", **settings, out=tmp_path)
    per_train, per_test = run.config.method_class.passes_per_image(run.config)
    estimate = per_train * len(run._stream.train) + per_test * len(run._stream.test)
    assert run.record["passes"] == pytest.approx(estimate, rel=0.03)
