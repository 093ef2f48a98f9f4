"""The audit of batch dependence, and the probes of prompt pools."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

from hidekit import HidekitError, probes
from hidekit.probes import borrowing
from hidekit.probes.audit import batches
from hidekit.study.gap import published_record

TASKS = np.repeat([0, 1], 20)
GUESSES = np.where(np.arange(40) % 5, TASKS, 1 - TASKS)  # A fifth are wrong.


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_the_audit_catches_voting_and_clears_a_model_without_it(kind):
    def voting(batch):
        assert type(batch) is type(images)
        return [np.bincount(np.asarray(batch)).argmax()] * len(batch)

    images, options = kind(GUESSES.tolist()), {"labels": TASKS, "batch_sizes": [20, 40]}
    table = probes.batch_dependence(voting, images, **options).set_index(["order", "batch_size"])
    assert table.loc["alone", 1].tolist() == [0, 80]
    assert table.loc["task-sorted", 40].tolist() == [20, 100]
    assert table.loc["shuffled", 40].tolist() == [50, 50]
    honest = probes.batch_dependence(lambda batch: batch, images, **options)
    assert honest[["changed", "accuracy"]].to_numpy().tolist() == [[0, 80]] * 5


def test_the_audit_sees_logits_move_where_no_label_does():
    def centred(batch):
        return batch - 0.01 * batch.mean(0)

    table = probes.batch_dependence(centred, np.eye(2)[TASKS], tasks=TASKS, batch_sizes=[40])
    assert table["changed"].tolist() == [0, 0, 0]
    assert table["logit_change"].tolist() == pytest.approx([0, 0, 0.005])


@pytest.mark.parametrize("method", ["l2p", "sprompt"])
def test_our_own_models_pass_the_audit(trained, method):
    run = trained.vary(method=method)
    table = probes.batch_dependence(run, batch_sizes=[7])
    assert table["changed"].max() == 0
    assert table["logit_change"].max() < 1e-4
    assert table["accuracy"].tolist() == pytest.approx([run.faa] * 3)
    test = run._stream.test
    files, names = [i.name for i in test.images], [run.classes[label] for label in test.labels]
    by_name = probes.batch_dependence(run.predict, files, labels=names, batch_sizes=[7])
    pd.testing.assert_frame_equal(by_name, table.drop(columns="logit_change"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predict": lambda batch: [0]}, "for each of its 2 images"),
        ({"images": []}, "Give the images"),
        ({"images": "photos/"}, "as a list"),
        ({"labels": [1]}, "images has 2, labels has 1"),
        ({"batch_sizes": [0]}, "above 0"),
    ],
)
def test_bad_input_to_the_audit_is_named(arguments, message):
    with pytest.raises(HidekitError, match=message):
        probes.batch_dependence(**{"predict": list, "images": [1, 2]} | arguments)


def test_task_sorted_batches_hold_one_task_and_every_image_once():
    plan = batches(40, 8, "task-sorted", TASKS, 0)
    assert [set(TASKS[rows]) for rows in plan] == [{0}] * 3 + [{1}] * 3
    assert sorted(np.concatenate(plan)) == list(range(40))


def test_the_swap_and_voting_are_the_published_codes():
    pairs = torch.tensor([[0, 10], [1, 11], [2, 12], [3, 13]])  # Keys and values.
    assert borrowing.swap(pairs).tolist() == [[0, 1], [2, 3], [10, 11], [12, 13]]
    assert torch.equal(borrowing.swap(pairs[:1]), pairs[:1])
    assert borrowing.vote(torch.tensor([2, 0, 2])).tolist() == [2, 2, 2]


@pytest.mark.parametrize("neighbours", [True, False])
def test_swapped_features_are_those_of_a_reshaped_batch(trained, neighbours):
    model, test = trained._model, trained._stream.test
    tasks = torch.arange(len(test)) % 3
    plan = batches(len(test), 5, "shuffled", None, 0)
    features = borrowing._swapped_features(model, test, tasks, plan, neighbours)
    pool = torch.stack(model.prompts).permute(1, 2, 0, 3, 4)  # [blocks, 2, tasks, length, width]
    for rows in plan[:2]:
        pixels = model.bank.pixels([test.images[row] for row in rows])
        for place, row in enumerate(rows):
            chosen = pool[:, :, tasks[rows] if neighbours else tasks[row].repeat(len(rows))]
            prefix = chosen.reshape(len(pool), len(rows), 2, *pool.shape[3:]).transpose(0, 1)
            wanted = model.backbone(pixels, prefix)[place]
            torch.testing.assert_close(features[row], wanted, atol=1e-4, rtol=1e-4)


def test_leakage_starts_from_the_honest_result_and_stores_no_faulty_feature(trained, monkeypatch):
    sizes, swap = set(), borrowing.swap
    monkeypatch.setattr(borrowing, "swap", lambda pairs: sizes.add(len(pairs)) or swap(pairs))
    trained.fill_bank()
    stored = set(trained.folder.parent.rglob("*"))
    faa = probes.leakage(trained).set_index(["mix_up", "voting", "order"])["faa"]
    assert set(trained.folder.parent.rglob("*")) == stored
    assert faa[False, False].tolist() == pytest.approx([trained.faa] * 3)
    assert faa[False, True, "task-sorted"] == pytest.approx(trained.vary(router="true").faa)
    assert {1, trained.config.batch_size, 24} <= sizes
    assert published_record(trained)["faa"] == pytest.approx(faa[True, False, "task-sorted"])


def test_without_the_swap_the_published_evaluation_is_ours(trained, monkeypatch):
    monkeypatch.setattr(borrowing, "swap", lambda pairs: pairs)
    assert probes.as_published(trained)["correct"].tolist() == trained.record["correct"]
    faa = probes.leakage(trained).set_index(["mix_up", "voting", "order"])["faa"]
    assert faa[True].tolist() == pytest.approx(faa[False].tolist())


def test_selection_shares_are_those_of_the_keys(trained):
    l2p, dual = (trained.vary(method=method) for method in ("l2p", "dualprompt"))
    totals = probes.prompt_selection(l2p).groupby("task")["share"].sum()
    assert totals.tolist() == pytest.approx([l2p.config.top_k] * 3)
    shares = probes.prompt_selection(dual)["share"].to_numpy().reshape(3, 3)
    np.testing.assert_allclose(24 * shares, dual.record["task_confusion"], atol=1e-5)
    with pytest.raises(HidekitError, match="needs a run of l2p or dualprompt, not of hide"):
        probes.prompt_selection(trained)


def test_attention_to_components_is_the_papers_cosine(trained):
    run = trained.vary(method="coda")
    pool, test = run._model.kept, run._stream.test
    queries = run._model.bank.uninstructed(test.select(test.tasks == 2).images)
    cosines = [
        F.cosine_similarity(queries * pool["attention"][m, 1], pool["keys"][m, 1][None])
        for m in (2, 3)
    ]
    found = probes.component_attention(run).query("task == 3 and block == 2 and source == 2")
    assert found["weight"].item() == pytest.approx(sum(float(c.abs().mean()) for c in cosines))


def test_the_share_on_old_prompts_leaves_out_later_tasks():
    weights = [[5, 9, 9], [3, 1, 9], [1, 1, 2]]
    rows = [(t + 1, 1, s + 1, weights[t][s]) for t in range(3) for s in range(3)]
    shares = probes.old_prompt_attention(
        pd.DataFrame(rows, columns=["task", "block", "source", "weight"])
    )
    assert shares["share"].tolist() == [0, 0.75, 0.5]
    assert shares["even"].tolist() == pytest.approx([0, 1 / 2, 2 / 3])
