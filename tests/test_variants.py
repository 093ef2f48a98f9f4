"""What a researcher can vary, and the numbers that they can get at."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import METHODS
from PIL import Image
from scipy.stats import ttest_rel
from sklearn.datasets import load_digits

import hidekit
from hidekit import HidekitError, figures, probes
from hidekit.methods.hide.method import HiDe


class Same(hidekit.HiDe):
    pass


class Spread(hidekit.HiDe):
    version = 1

    class Settings:
        tau: float = 0.5

    def regulariser(self, features, labels):
        old = torch.cat([self.old_means, features.detach().mean(0, keepdim=True)])
        return (F.normalize(features) @ F.normalize(old).T / self.config.tau).logsumexp(1).mean()


class NearestRouter(hidekit.HiDe):
    def router(self, classes):
        return lambda features: -torch.cdist(features, classes.means)


class NearestHead(hidekit.HiDe):
    def head(self, classes):
        return lambda features: -torch.cdist(features, classes.means)


@pytest.fixture
def no_training(monkeypatch):
    return lambda: monkeypatch.setattr(HiDe, "minimise", lambda *_, **__: pytest.fail("it trained"))


def pictures(run, split="test"):
    return [image.decode() for image in getattr(run._stream, split).images]


def test_with_nothing_overridden_a_variant_is_hide(tiny, trained):
    same = hidekit.run(**tiny, method=Same)
    assert same.accuracy == trained.accuracy
    assert torch.equal(*(run.logits(tiny["data"]) for run in (same, trained)))


def test_a_regulariser_replaces_cr_and_its_setting_can_be_swept(tiny, trained):
    table = hidekit.sweep(
        **tiny, method=[Spread, "hide"], tau=[0.1, 0.5], out=trained.folder.parent
    )
    assert table["tau"].fillna(0).tolist() == [0.1, 0.5, 0]
    runs = list(map(hidekit.load, table["run_dir"]))
    assert len({float(run.prompts.sum()) for run in runs}) == 3
    assert torch.equal(runs[0].vary(cr_weight=0).prompts, trained.vary(cr_weight=0).prompts)
    assert runs[0].vary(tau=0.5).folder == runs[1].folder
    with pytest.raises(HidekitError, match="tau must be a number"):
        runs[0].vary(tau="warm")


def test_a_router_and_a_head_reuse_the_stored_prompts(trained, no_training):
    no_training()
    routed, headed = (trained.vary(method=method) for method in (NearestRouter, NearestHead))
    train, test = (pictures(trained, split) for split in ("train", "test"))
    means = trained.features(train, instructed=False).view(6, 12, -1).mean(1)
    nearest = torch.cdist(trained.features(test, instructed=False), means).argmin(1)
    assert routed.predict(test)["task"].tolist() == (nearest // 2 + 1).tolist()
    own = trained.vary(scenario="task").features(train, task=trained._stream.train.tasks + 1)
    expected = -torch.cdist(trained.features(test), own.view(6, 12, -1).mean(1))
    torch.testing.assert_close(headed.logits(test), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", [Spread, NearestRouter, NearestHead])
def test_a_variant_works_in_probes_the_audit_and_the_panel(trained, method):
    run = trained.vary(method=method)
    assert probes.decomposition(run)["correct"] == pytest.approx(run.faa)
    assert probes.batch_dependence(run, batch_sizes=[7])["changed"].max() == 0
    assert probes.leakage(run)["faa"][0] == pytest.approx(run.faa)
    panel = hidekit.widgets.AblationPanel(run)
    for switch, change in (("tii", {"router": "keys"}), ("tap", {"head": "trained"})):
        panel.controls[switch].value = False
        assert panel.record["accuracy"] == run.vary(**change).accuracy
        panel.controls[switch].value = True


@pytest.mark.parametrize("method", METHODS)
def test_features_history_the_module_and_the_probes_serve_every_method(trained, method):
    run, images = trained.vary(method=method), pictures(trained)
    frozen, own = (run.features(images, instructed=choice) for choice in (False, True))
    assert torch.equal(frozen, trained.features(images, instructed=False))
    changes = method not in ("linear", "ncm", "lda", "ranpac-frozen")
    assert torch.equal(frozen, own) != changes
    assert (probes.cka_by_task(run)["cka"].min() < 1 - 1e-9) == changes
    assert len(probes.embeddings(run)) == 48
    assert probes.task_identity(run)["task_accuracy"][0] == 100
    assert run.history.empty != run.config.method_class.trains
    module, pixels = run.module(), torch.tensor(np.stack(images)).permute(0, 3, 1, 2)
    assert isinstance(module, torch.nn.Module)
    for given in (pixels, pixels / 255):
        torch.testing.assert_close(module(given), run.logits(images), atol=2e-3, rtol=1e-3)


def test_the_history_and_the_prompts(trained):
    terms = trained.history.groupby(["task", "epoch"])["term"].agg(list)
    assert terms.tolist() == [["cross-entropy", "regulariser"]] * 3 * trained.config.epochs
    assert trained.prompts.shape == (3, 2, 2, 5, 32)
    with pytest.raises(HidekitError, match="keeps no prompts"):
        _ = trained.vary(method="ncm").prompts


def test_arrays_an_npz_and_a_dataset_are_one_stream(tiny):
    digits = load_digits()
    x, y = (15 * digits.images[:200]).astype(np.uint8), digits.target[:200]
    np.savez("digits.npz", x=x, y=y)
    tensors = torch.utils.data.TensorDataset(torch.tensor(x[:, None] / 255), torch.tensor(y))
    settings = tiny | {"method": "ncm", "class_order": [7, 2, 9, 0]}
    runs = [hidekit.run(**settings | {"data": data}) for data in ((x, y), "digits.npz", tensors)]
    assert len({run.folder for run in runs}) == 1
    assert runs[0].classes == ["7", "2", "9", "0"]
    assert len(probes.embeddings(runs[0], classes=[7, 2, 9, 0])["class"].unique()) == 4
    for change, message in [
        ({"data": (x, y[:5])}, "200 images but 5 labels"),
        ({"data": (x - 99.5, y)}, "white is ambiguous"),
        ({"class_order": [1, 1, 2]}, "has 1 twice"),
    ]:
        with pytest.raises(HidekitError, match=message):
            hidekit.run(**settings | {"data": (x, y)} | change)


def test_seed_1993_gives_lamda_pilots_class_order(tiny):
    x = np.random.default_rng(0).integers(0, 256, (200, 4, 4), dtype=np.uint8)
    run = hidekit.run(**tiny | {"data": (x, np.arange(200) // 2)}, method="ncm", seed=1993)
    assert run.classes[:10] == ["68", "56", "78", "8", "23", "84", "90", "65", "74", "76"]


def test_compare_pairs_the_images(trained):
    def right(run):
        table = probes.predictions(run, details=True).sort_values("path")
        return 100.0 * table.eval("label == predicted").to_numpy()

    other = trained.vary(head="trained", seed=1)  # Its classes come in another order.
    result = hidekit.compare(trained, other)
    assert result["paired"]
    assert result["difference"] == pytest.approx(trained.faa - other.faa)
    theirs = ttest_rel(right(trained), right(other)).confidence_interval()
    assert (result["low"], result["high"]) == pytest.approx(theirs, abs=1)
    same = hidekit.compare(trained, trained)
    assert same["low"] < same["difference"] == 0 < same["high"]
    seeds = hidekit.compare([trained, trained.vary(seed=1)], [trained.vary(head="trained"), other])
    assert seeds["seeds"] == 2
    with pytest.raises(HidekitError, match="different images"):
        hidekit.compare(trained, trained.vary(test_per_class=3, method="ncm"))


def test_the_interval_covers_the_truth_95_times_in_100(trained):
    random, covered = np.random.default_rng(0), []

    def record(marks):
        correct = ["".join(map(str, own)) for own in marks.astype(int)]
        return trained.record | {"correct": correct, "n_test": 600, "faa": 100 * marks.mean()}

    for _ in range(400):
        ease = random.random((6, 100))
        a, b = (ease + 0.2 * random.random((6, 100)) > level for level in (0.35, 0.40))
        result = hidekit.compare(record(a), record(b))
        covered.append(result["low"] < 5 < result["high"])
    assert 0.93 < np.mean(covered) < 0.98


def test_metrics_and_plots_of_other_codes_matrix():
    matrix = np.array([[90, 0, 0], [95, 80, 0], [70, 60, 50]])
    expected = {"faa": 60, "caa": (90 + 87.5 + 60) / 3, "ffm": 22.5, "bwt": -20}
    assert hidekit.summarise(matrix)[[*expected]].to_dict() == pytest.approx(expected)
    (ax,) = figures.comparison({"theirs": matrix}).axes
    assert ax.lines[0].get_ydata().tolist() == [90, 87.5, 60]
    with pytest.raises(HidekitError, match="transpose it"):
        hidekit.summarise(matrix.T)


@pytest.mark.parametrize("whole", [True, False])
def test_a_clip_tower_gives_transformers_own_features(tiny, tmp_path, whole):
    import transformers as hf

    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    vision = shape | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 4}
    torch.manual_seed(0)
    both = hf.CLIPConfig(text_config=shape | {"num_hidden_layers": 1}, vision_config=vision)
    model = hf.CLIPModel(both) if whole else hf.CLIPVisionModel(hf.CLIPVisionConfig(**vision))
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn_like(tensor)
    model.eval().save_pretrained(tmp_path / "clip")
    run = hidekit.run(**tiny | {"backbone": tmp_path / "clip", "epochs": 1})
    images = pictures(run)[:4]
    processor = hf.CLIPImageProcessor(do_resize=False, do_center_crop=False)
    pixels = processor(list(map(Image.fromarray, images)), return_tensors="pt")["pixel_values"]
    expected = (model.vision_model if whole else model)(pixels).pooler_output
    torch.testing.assert_close(run.features(images, instructed=False), expected, atol=1e-4, rtol=0)


def test_an_unread_setting_warns_but_not_in_a_sweep_over_methods(tiny):
    plain = {key: tiny[key] for key in ("data", "backbone", "image_size", "tasks")}
    with pytest.warns(UserWarning, match="head has no effect on ncm; it is read by hide, naive"):
        hidekit.run(**plain, method="ncm", head="lda")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert hidekit.sweep(**plain, method=["ncm", "lda"], head="lda")["error"].isna().all()
