import numpy as np
import pytest
import torch
from scipy.stats import ttest_rel
from sklearn.linear_model import Ridge

import hidekit
from hidekit.methods import plus
from hidekit.study import Study
from hidekit.study.plus import gains


def test_statistics_follow_the_drift_that_ridge_regression_finds():
    random = np.random.default_rng(0)
    before, old = random.normal(3, 2, (40, 5)), random.normal(1, 1, (30, 5))
    after = before + before @ random.normal(0, 0.3, (5, 5)) + random.normal(1, 0.1, (40, 5))
    ridge = Ridge(3 * len(before) * before.var(0).mean()).fit(before, after - before)
    moved = old + ridge.predict(old)

    def pooled(rows):
        return plus.Pooled(torch.tensor(rows.mean(0))[None], torch.tensor(np.cov(rows.T)))

    ours = plus.follow(pooled(old), torch.tensor(before), torch.tensor(after))
    torch.testing.assert_close(ours, pooled(moved))


def test_its_ingredients_share_one_training_and_each_changes_the_logits(tiny, monkeypatch):
    first = hidekit.run(**tiny, method="hide+", lr=0.03)
    monkeypatch.setattr(plus, "learn_module", lambda *_: pytest.fail("it trained again"))
    changes = {"routing": "frozen"}, {"routing": "latest"}, {"blend": False}
    logits = [first.vary(**change).logits(tiny["data"]) for change in ({}, *changes)]
    assert len({float(each.abs().sum()) for each in logits}) == 4


def test_with_a_module_that_stays_the_identity_it_is_the_frozen_discriminant(tiny):
    still = hidekit.run(**tiny, method="hide+", lr=1e-20)
    frozen = hidekit.run(**tiny, method="lda", shrinkage=still.config.shrinkage)
    torch.testing.assert_close(
        *(r.logits(tiny["data"]) for r in (still, frozen)), atol=1e-2, rtol=0
    )


def test_a_gain_has_the_paired_interval_and_agrees_with_the_records(tiny):
    right = np.random.default_rng(0).integers(0, 2, (2, 3, 2000))  # Steps, seeds, images.
    found = {
        name: [{"probes": {"correct": {"correct": seed}}} for seed in step]
        for name, step in zip("ab", right, strict=True)
    }
    (step,) = gains(found).itertuples()
    theirs = ttest_rel(*(100 * right.mean(1))[::-1]).confidence_interval()
    assert (step.gain - step.interval, step.gain + step.interval) == pytest.approx(theirs, abs=0.01)
    plot = Study(**tiny).show("ingredients")
    assert plot.data["accuracy"].iloc[-1] == pytest.approx(hidekit.run(**tiny, method="hide+").faa)
