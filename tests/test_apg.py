"""APG against worked examples and torch's own attention, and what each of its losses trains."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import tiny_vit
from torch import nn

import hidekit
from hidekit import HidekitError, probes
from hidekit.backbone.vit import Backbone
from hidekit.core.hardware import generator
from hidekit.methods.apg import network
from hidekit.methods.apg.distortion import distort
from hidekit.methods.apg.knowledge import Knowledge, Recalled
from hidekit.methods.apg.losses import Seen, losses, triplet
from hidekit.methods.apg.method import LOSSES as APG_LOSSES
from hidekit.methods.trainer import warm_cosine
from hidekit.runs import metrics, store
from hidekit.runs.config import configure

WIDTH, CLASSES = 32, 4
PIXELS = torch.randint(256, (6, 3, 16, 16), generator=generator("pixels"))


def normal(*shape):
    return torch.randn(*shape, generator=generator(shape))


def parts(prompts=2):
    random = generator("parts")
    own = network.new_generator(WIDTH, prompts, random) | network.new_head(CLASSES, WIDTH, random)
    return own | {"candidates": normal(CLASSES, WIDTH)}


def backbone():
    return Backbone(tiny_vit(), ((0.5,) * 3, (0.5,) * 3))


@pytest.fixture(scope="module")
def apg(trained):
    return trained.vary(method="apg")


def test_the_generator_is_grouped_attention_over_the_query_and_the_candidates():
    own, queries = parts(), normal(3, WIDTH)

    def layer(name, x, rows=slice(None)):
        return F.linear(x, *(own[f"generator.{name}.{kind}"][rows] for kind in ("weight", "bias")))

    def heads(x):
        return x.view(len(x), 4, 8).transpose(0, 1)

    made = network.generate(own, queries)
    for image, query in enumerate(queries):
        z = F.layer_norm(layer("in2", F.gelu(layer("in1", query))), [WIDTH])[None]
        both = torch.cat([z, own["candidates"]])
        for group in range(2):
            rows = slice(group * WIDTH, (group + 1) * WIDTH)
            q, k, v = (
                heads(layer(name, x, rows))
                for name, x in (("query", z), ("key", both), ("value", both))
            )
            mixed = F.scaled_dot_product_attention(q, k, v).flatten() / math.sqrt(8)
            prompt = layer("out2", F.gelu(layer("out1", layer("mix", mixed))))
            torch.testing.assert_close(made.prompts[image, group], prompt)
            scores = (q @ k.mT)[:, 0, 1:] / math.sqrt(8)
            torch.testing.assert_close(made.scores[image, 4 * group : 4 * group + 4], scores)


def test_prompts_join_the_tokens_once_above_the_generators_block():
    vit, prompts = tiny_vit(), normal(6, 2, WIDTH)
    x = vit.blocks[0](vit._pos_embed(vit.patch_embed(PIXELS / 127.5 - 1)))
    expected = vit.norm(vit.blocks[1:](torch.cat([x, prompts], dim=1)))[:, 0]
    ours = backbone()
    found = ours.finish(ours.stem(PIXELS, 1), 1, inputs=prompts)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


def test_a_logit_weighs_its_proxies_by_their_softmax():
    bias = torch.tensor([[math.log(9)] + [0.0] * 9, [2.0] * 10])
    own = {"proxies": torch.zeros(2, 10, 1), "proxy_bias": bias}
    assert network.proxy_logits(own, torch.ones(1, 1))[0].tolist() == pytest.approx(
        [math.log(3), 2]
    )


def test_the_triplet_loss_takes_the_hardest_pairs_and_skips_lone_anchors():
    points, labels = torch.tensor([[0.0], [1], [4], [6]]), torch.tensor([0, 0, 0, 1])
    expected = sum(math.log1p(math.exp(far - near)) for far, near in [(4, 6), (3, 5), (4, 2)]) / 3
    assert triplet(points, labels).item() == pytest.approx(expected)
    for labels in (torch.zeros(4), torch.arange(4)):
        same = torch.ones(4, 3, requires_grad=True)
        triplet(same, labels).backward()
        assert same.grad.tolist() == [[0] * 3] * 4


SCORING = {"in1", "in2", "norm", "query", "key", "candidates"}
GENERATING = SCORING | {"value", "mix", "out1", "out2"}
HEAD = {"proxies", "proxy_bias"}


@pytest.mark.parametrize(
    ("loss", "trains"),
    list(zip(APG_LOSSES, [GENERATING | HEAD, HEAD, GENERATING, SCORING, GENERATING], strict=True)),
)
def test_a_loss_has_a_gradient_in_what_it_should_train_and_nowhere_else(loss, trains):
    own, vit = {k: v.requires_grad_() for k, v in parts().items()}, backbone()
    x, labels = vit.stem(PIXELS, 1), torch.tensor([2, 3] * 3)
    seen = Seen(x[:, 0], labels, labels, lambda prompts: vit.finish(x, 1, inputs=prompts))
    recalled = Recalled(normal(4, WIDTH), -normal(4, WIDTH), normal(4, 2, WIDTH), labels[:4] - 2)
    (value,) = losses(own, [loss], seen, recalled).values()
    value.backward()
    moved = {k for k, v in own.items() if v.grad is not None and v.grad.abs().max() > 1e-9}
    assert {name.removeprefix("generator.").split(".")[0] for name in moved} == trains
    assert all(tensor.grad is None for tensor in vit.parameters())


def test_the_pool_and_attention_losses_match_worked_values():
    own, queries, labels = parts(), normal(4, WIDTH), torch.tensor([0, 1, 2, 3])
    own["proxies"] = torch.zeros_like(own["proxies"])
    made = network.generate(own, queries)
    recalled = Recalled(queries, queries, made.prompts + 0.25, labels)
    found = losses(own, ["conc", "cona", "attn"], Seen(queries, labels, labels, None), recalled)
    attention = -made.scores.log_softmax(2)[labels, :, labels].mean()
    assert {name: value.item() for name, value in found.items()} == pytest.approx(
        {"conc": math.log(4), "cona": 0.25, "attn": attention.item()}
    )


@pytest.mark.parametrize("loss", APG_LOSSES)
def test_each_loss_can_be_switched_off_or_stand_alone(apg, loss):
    off = apg.vary(**{f"{loss}_weight": 0})
    alone = apg.vary(**{f"{other}_weight": 0 for other in APG_LOSSES if other != loss})
    logits = [run.logits(apg.config.data) for run in (apg, off, alone)]
    assert all(each.isfinite().all() for each in logits)
    assert not torch.allclose(logits[0], logits[1])


def test_old_candidates_and_pool_entries_stay_fixed(tiny, states):
    hidekit.run(**tiny, method="apg")
    for task, state in enumerate(states):
        for name in ("candidates", "centroids"):
            assert torch.equal(state[name], states[-1][name][: 2 * task + 2])
        pool = [name for name in state if name.startswith(("queries.", "features."))]
        assert len(pool) == 2 * 4 * (2 * task + 2)
        assert all(torch.equal(state[name], states[-1][name]) for name in pool)
    for name in ("generator.mix.weight", "proxies"):
        assert not torch.equal(states[0][name][:2], states[1][name][:2])


def test_a_centroid_is_its_own_classs_mean_prompt_and_batches_are_even(apg):
    model, task = apg._model, apg._stream.task(2)
    prompts = model.generated(task.images, 2)
    means = torch.stack([prompts[task.labels == label].mean(0) for label in task.classes])
    torch.testing.assert_close(model.kept["centroids"][4:], means)
    drawn = Knowledge(model.kept, 6000, torch.device("cpu")).draw(generator(0))
    assert drawn.labels.bincount().tolist() == [1000] * 6
    real = model.features(task.images)[task.labels == 5]
    torch.testing.assert_close(drawn.features[-1000:].mean(0), real.mean(0), atol=0.1, rtol=0)


@pytest.mark.parametrize(("augmented", "passes"), [({}, 1), ({"flip": True}, 3)])
def test_the_lower_blocks_see_an_unaugmented_image_once(tiny, monkeypatch, augmented, passes):
    seen, stem = [], Backbone.stem

    def spy(self, pixels, blocks):
        seen.append(len(pixels.unique(dim=0)))
        return stem(self, pixels, blocks)

    monkeypatch.setattr(Backbone, "stem", spy)
    hidekit.run(**tiny, method="apg", epochs=2, **augmented)
    again = sum(seen) - (72 * passes + 72)  # A test batch that holds a new image passes whole.
    assert 0 <= again <= 2 * 25


def test_from_scratch_the_vit_learns_on_the_first_task_alone(tiny, states):
    settings = tiny | {"backbone": "scratch-small", "image_size": 14, "first_epochs": 10}
    torch.manual_seed(1)
    run = hidekit.run(**settings, method="apg", batch_size=12)
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())
    start = run._model.bank.load_backbone(trainable=True).vit.state_dict()
    for name in ("patch_embed.proj.weight", "blocks.5.mlp.fc1.weight"):
        assert not torch.equal(states[0][f"network.{name}"], start[name])
        assert torch.equal(states[0][f"network.{name}"], states[-1][f"network.{name}"])
    assert run.faa > 2 * 100 / 6
    other = hidekit.runs.config.configure(**settings, method="apg", seed=1)
    assert hidekit.backbone.bank.Bank(other).weights.sha256 != run.record["sha256"]["weights"]


def test_distortion_is_seeded_and_gives_smoothed_mixed_targets():
    labels = torch.tensor([0, 1] * 3)
    (pixels, targets), (again, _) = (distort(PIXELS, labels, 4, generator(1)) for _ in range(2))
    assert torch.equal(pixels, again)
    assert not torch.equal(pixels, PIXELS.float())
    torch.testing.assert_close(targets[:, 2:], torch.full((6, 2), 0.025))
    torch.testing.assert_close(targets.sum(1), torch.ones(6))


def test_the_schedule_warms_up_and_ends_on_its_floor():
    shares = [warm_cosine(done, 0.2, 0.1, 0.5) for done in (0, 0.1, 0.2, 0.6, 1)]
    assert shares == pytest.approx([0.1, 0.55, 1, 0.75, 0.5])


def test_apgs_metrics_weigh_images_and_not_tasks(apg):
    assert metrics.stage_accuracy([[90], [80, 20]], [50, 10]) == [90, 70]
    run = apg.vary(protocol="B4-T2")
    right = probes.predictions(run).eval("label == predicted")
    assert run.record["task_sizes"] == [4, 1, 1]
    assert run.record["last_accuracy"] == pytest.approx(100 * right.mean())
    assert run.record["last_accuracy"] != pytest.approx(run.faa)
    assert "Last stage" in repr(run)
    old = {key: value for key, value in run.record.items() if key != "average_accuracy"}
    store.write_record(run.folder / "old.json", old)
    assert store.read_record(run.folder / "old.json") == run.record


def test_generated_prompts_are_those_of_each_stage(tiny, states):
    run = hidekit.run(**tiny, method="apg")
    images = run._stream.test.images[:5]
    queries = run._model._pass(images)[0]
    for stage, state in enumerate(states):
        assert torch.equal(run._model.generated(images, stage), network.generate(state, queries)[0])
    assert probes.generated_prompts(run).groupby("features")["class"].nunique().tolist() == [
        2,
        4,
        6,
    ]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"protocol": "B50-T10"}, {"first_task": 50, "tasks": 11, "generator_block": 6}),
        ({"protocol": "b0-t5"}, {"first_task": None, "tasks": 5, "tri_weight": 0, "lr": 0.0001875}),
        ({"data": "resisc45"}, {"tasks": 9, "knowledge_growth": 10, "knowledge_draws": 600}),
        ({"backbone": "scratch"}, {"generator_block": 10, "batch_size": 256, "tri_weight": 1}),
    ],
    ids=str,
)
def test_the_published_protocols_and_recipes(settings, expected):
    config = configure("paper", method="apg", **settings)
    assert {key: getattr(config, key) for key in expected} == expected
    assert configure(**config.changes()) == config


def test_the_untrained_vit_is_the_supplements():
    vit = hidekit.backbone.bank.Bank(
        configure("paper", method="apg", backbone="scratch")
    ).load_backbone(True)
    assert round(len(nn.utils.parameters_to_vector(vit.parameters())) / 1e6) == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generator_block": 3}, "below the backbone's 3 blocks"),
        ({"protocol": "50+10"}, "like B50-T10"),
        ({"protocol": "B2-T2"}, "not both"),
        ({"generated_prompts": 0, "cls_weight": 0, "conc_weight": 0}, "switched off"),
        ({"method": "hide", "backbone": "scratch"}, "needs pretrained weights"),
    ],
)
def test_bad_settings_name_their_cause(tiny, settings, message):
    with pytest.raises(HidekitError, match=message):
        hidekit.run(**tiny | {"method": "apg"} | settings)


def test_the_loss_panel_trains_what_it_lacks_and_its_code_gives_its_view(tiny):
    run = hidekit.run(**tiny, method="apg")
    panel = hidekit.widgets.LossPanel(run)
    assert panel.record["id"] == run.record["id"]
    panel.controls["generator"].value = False
    panel.wait()
    assert panel.record is None
    assert panel.controls["tri"].disabled
    assert "needs training" in panel._summary.value
    panel.train().join()
    panel.wait()
    scope = {"hidekit": hidekit}
    exec(panel.code, scope)
    assert scope["shown"].config.generated_prompts == 0
    assert f"{scope['shown'].record['last_accuracy']:.2f}" in panel._summary.value
    panel.controls["cls"].value = panel.controls["conc"].value = False
    panel.wait()
    assert "switched off" in panel._message.value


def test_the_loss_panel_shows_shipped_records_without_training(forbid_backbone):
    forbid_backbone()
    study = hidekit.study.Study("laptop")
    panel = hidekit.widgets.LossPanel(study)
    panel.controls["cona"].value = False
    assert panel.record["last_accuracy"] == study.show("table-a5").mean["Last stage"].iloc[5]
