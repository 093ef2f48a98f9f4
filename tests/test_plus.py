import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import hidekit
from hidekit.methods import plus
from hidekit.study import Study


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
    monkeypatch.setattr(plus.HiDePlus, "wtp", lambda *_: pytest.fail("it trained again"))
    changes = {"routing": "frozen"}, {"routing": "latest"}, {"blend": False}
    logits = [first.vary(**change).logits(tiny["data"]) for change in ({}, *changes)]
    assert len({float(each.abs().sum()) for each in logits}) == 4


def test_with_a_module_that_stays_the_identity_it_is_the_frozen_discriminant(tiny):
    still = hidekit.run(**tiny, method="hide+", lr=1e-20)
    frozen = hidekit.run(**tiny, method="lda", shrinkage=still.config.shrinkage)
    torch.testing.assert_close(
        *(r.logits(tiny["data"]) for r in (still, frozen)), atol=1e-2, rtol=0
    )


def test_the_ingredients_gains_add_up_to_the_records_difference(tiny):
    first, last = (
        hidekit.run(**tiny, method="hide+", **own)
        for own in ({"routing": "frozen", "blend": False}, {})
    )
    gains = Study(**tiny).show("ingredients").data
    assert gains["difference"].sum() == pytest.approx(last.faa - first.faa)
