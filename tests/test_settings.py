"""How settings are resolved, kept and found again."""

import copy
import json
import shutil

import pytest
import torch
from helpers import ROOT, write_class

import hidekit
from hidekit import HidekitError
from hidekit.data.division import load_stream
from hidekit.methods import optimiser
from hidekit.methods.presets import Situation
from hidekit.runs import store
from hidekit.runs.config import configure
from hidekit.runs.continuing import settings_after
from hidekit.runs.records import config_of, describe, portable
from hidekit.runs.scoring import sampled


class Head(hidekit.Method):
    class Settings:
        epochs = 7
        lr = 0.5

    def learn(self, task):
        weight = torch.zeros(self.backbone.width, len(task.classes))

        def loss(pixels, labels):
            return torch.nn.functional.cross_entropy(self.backbone(pixels) @ weight, labels)

        self.train(task, loss, (weight, self.config.lr))
        self.append("weight", weight.T)

    def score(self, features):
        return features @ self.kept["weight"].T


def varied(config, **settings):
    return configure(**config.changes() | settings)


def test_what_was_given_stays_given_and_the_rest_follows(trained):
    config = varied(configure("demo", data="digits", tasks=5), scale="laptop")
    assert (config.data, config.tasks, config.image_size) == ("digits", 5, 84)
    assert varied(configure(lr=0.03), method="coda").lr == 0.03
    assert varied(configure(), method="coda").lr == 0.003
    stored = hidekit.load(trained.vary(lr=0.03).folder.parent / trained.folder.name)
    assert stored.vary(method="l2p").config.pool_size == 6


def test_an_archives_path_gets_the_recipe_of_its_name(tmp_path):
    (archive := tmp_path / "cifar-100-python.tar.gz").touch()
    named, by_path = (configure("paper", recipe="released", data=d) for d in ("cifar100", archive))
    assert (by_path.epochs, by_path.normalise) == (50, "cifar100")
    assert by_path.replace(data="cifar100") == named


def test_a_classes_default_beats_the_scales_and_yields_to_the_caller():
    assert (configure(method=Head).epochs, configure("paper", method=Head).lr) == (7, 0.5)
    assert configure(method=Head, epochs=2).epochs == 2


@pytest.mark.parametrize("name", ["alpha", "seed"])
def test_a_name_that_may_be_meant_either_way_is_refused(name):
    class Mine(hidekit.HiDe):
        Settings = type("Settings", (), {name: 0.5})

    with pytest.raises(HidekitError, match=f"Mine declares {name}, which is already a setting"):
        configure(method=Mine)


def test_a_variant_that_extends_the_settings_changes_their_defaults():
    class Mine(hidekit.HiDe):
        class Settings(hidekit.HiDe.Settings):
            alpha = 0.5
            tau: float = 2.0

    config = configure("laptop", method=Mine)
    assert (config.alpha, config.tau, config.lr) == (0.5, 2, configure("laptop").lr)


@pytest.mark.parametrize("parent", [object, hidekit.HiDe.Settings])
def test_a_users_function_of_defaults_is_refused_rather_than_ignored(parent):
    class Mine(hidekit.HiDe):
        class Settings(parent):
            def set_defaults(self, case):
                self.lr = 0.5

    with pytest.raises(HidekitError, match="Mine's set_defaults would never be called"):
        configure(method=Mine)


def test_committed_records_are_found_by_their_settings():
    for file in sorted((ROOT / "data" / "records").glob("*.json"))[::10]:
        config = config_of(store.read_record(file))
        assert configure(**config.as_dict()).key() == config.key()


def test_a_users_method_gets_the_optimiser_that_its_settings_name(tiny, monkeypatch):
    made, step = [], optimiser.Optimiser.step

    def spy(self, *arguments):
        made.append((type(self.inner).__name__, self.inner.defaults["weight_decay"]))
        return step(self, *arguments)

    monkeypatch.setattr(optimiser.Optimiser, "step", spy)
    assert hidekit.run(**tiny, method=Head, epochs=1).config.optimiser == "adam"
    assert made[-1] == ("Adam", 0)
    hidekit.run(**tiny, method=Head, epochs=1, optimiser="sgd", weight_decay=0.01)
    assert made[-1] == ("SGD", 0.01)


def test_a_record_holds_only_what_its_method_reads_and_gives_its_run(trained):
    record = hidekit.load(trained.folder).record
    assert "generator_block" not in record["config"]
    assert hidekit.run(**record["config"], out=trained.folder.parent).folder == trained.folder
    assert str(trained.config.data) not in json.dumps(portable(record))


def test_a_run_keeps_its_values_when_a_later_version_has_other_defaults():
    record = configure("laptop", seed=1).as_record()
    record["config"]["lr"] = 0.007
    assert config_of(record).changes() == {"scale": "laptop", "seed": 1, "lr": 0.007}


def test_a_tasks_size_is_known_by_name_or_by_counting(tiny):
    assert Situation(configure("paper")).images_per_task == 5000
    assert Situation(configure("laptop", classes_per_task=4)).images_per_task == 200
    assert Situation(configure(**tiny)).images_per_task == 24


@pytest.mark.parametrize("method", ["hide", "hide+", "coda", "inflora"])
def test_the_default_rate_falls_as_a_task_takes_more_steps(method):
    def lr(scale="overnight", **settings):
        return configure(scale, method=method, **settings).lr

    assert lr(train_per_class=None) == lr(epochs=5) == pytest.approx(lr() / 5)
    assert lr(train_per_class=20) == lr(train_per_class=None, batch_size=50) == lr()
    assert lr(train_per_class=None, lr=0.07) == 0.07
    assert lr("paper", epochs=100) == lr("paper")


def test_eases_rate_on_sup_21k_follows_the_resolution():
    def lr(scale, **settings):
        return configure(scale, method="ease", backbone="sup-21k", **settings).lr

    assert lr("overnight") == lr("laptop", image_size=224) == 0.0002
    assert lr("laptop") == lr("overnight", image_size=128) == 0.001


def test_the_rate_follows_the_steps_in_ones_own_folders_and_in_later_learning(tiny, trained):
    few = configure(**tiny, batch_size=1, epochs=4)  # 96 steps
    assert configure(**tiny, batch_size=1, epochs=25).lr == pytest.approx(few.lr / 6)
    later = settings_after(trained.folder, trained.config, "fp32")
    later |= {"data": tiny["data"], "batch_size": 1, "epochs": 25}  # 72 images in one task
    assert configure(**later).lr == pytest.approx(few.lr / 18, rel=0.05)
    assert settings_after(trained.folder, configure(**tiny, lr=0.07), "fp32")["lr"] == 0.07


def test_a_method_that_cannot_forget_does_not_when_stages_are_sampled(tiny):
    run = hidekit.run(**tiny, method="ncm", scenario="task", interim_share=0.3)
    assert run.accuracy[-1][:2] != run.accuracy[-2]
    assert (run.ffm, run.bwt) == pytest.approx((0, 0))
    assert "earlier stages on 30% of the test images" in describe([run.record])
    stream = load_stream(run.config)
    chosen = stream.test.select(torch.tensor(sampled(12, 0.3) * 6) & (stream.test.tasks < 2))
    assert stream.seen(1, 0.3).images == chosen.images


def test_a_stored_records_forgetting_is_corrected_on_reading():
    file = ROOT / "tests" / "stored" / "sampled-record.json"
    assert json.loads(file.read_text())["ffm"] == pytest.approx(4.96, abs=0.005)
    assert store.read_record(file)["ffm"] == pytest.approx(6.72, abs=0.005)


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "coda", "inflora", "sprompt++", "linear"])
def test_one_class_in_a_task_is_refused_where_nothing_would_be_learned(tiny, method):
    with pytest.raises(HidekitError, match=r"Task 1 has one class.*choose from: hide, hide\+"):
        hidekit.run(**tiny | {"tasks": 6}, method=method)


def test_learning_more_keeps_the_statistics_and_claims_no_forgetting(trained, tmp_path):
    write_class(tmp_path / "new" / "g", 30, 5)
    with pytest.raises(HidekitError, match="needs its own statistics"):
        trained.learn("new", statistics="variance")
    assert "not measured" in repr(trained.learn("new", out="runs"))


def test_an_earlier_cells_torch_defaults_change_nothing(tiny, trained):
    expected = trained.logits(tiny["data"])
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            logits = hidekit.run(**tiny).logits(tiny["data"])
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("method", ["hide", "hide+", "finetune"])
def test_the_module_is_copied_saved_and_given_any_float(trained, method):
    module, pixels = trained.vary(method=method).module(), torch.rand(2, 3, 16, 16).half()
    expected = module(pixels.float())
    torch.save(module, "module.pt")
    for each in (copy.deepcopy(module), torch.load("module.pt", weights_only=False)):
        assert torch.equal(each(pixels), expected)
        assert torch.equal(each(pixels.double()), expected)
    levels = (255 * pixels).byte()
    assert torch.allclose(module(levels.float()), module(levels), atol=1e-3)
    for wrong in (255 * pixels.float(), 4 * pixels - 2):
        with pytest.raises(HidekitError, match="white is ambiguous"):
            module(wrong)


def test_copies_of_training_images_are_in_the_record_the_summary_and_each_call(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    shutil.copy(data / "train" / "plain" / "00.png", data / "test" / "plain" / "00.png")
    for _ in range(2):
        with pytest.warns(UserWarning, match="1 of 72 test images are copies"):
            run = hidekit.run(**tiny | {"data": data}, method="ncm")
    assert "1 of 72 test images are copies" in repr(hidekit.load(run.folder))


def test_another_readout_of_a_variant_in_hand_trains_nothing(tiny):
    calls = []

    class Mine(hidekit.HiDe):
        def regulariser(self, features, labels):
            calls.append(1)
            return features.mean()

    run = hidekit.run(**tiny, method=Mine)
    once = len(calls)
    assert torch.equal(run.vary(head="lda").prompts, run.prompts)
    assert len(calls) == once
    run.vary()
    assert len(calls) == 2 * once
