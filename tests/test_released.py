"""`recipe="released"` against the scripts of thu-ml/HiDe-Prompt."""

import pytest
import torch
from helpers import METHODS
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from hidekit.core.hardware import generator
from hidekit.data.pixels import area_crops
from hidekit.methods.trainer import rate
from hidekit.runs.config import configure

OTHERS = ("ibot-21k", "ibot-1k", "dino-1k", "moco-1k")
TWO = ("sup-21k", "ibot-21k")
SCRIPTS = [  # Benchmark, backbones, epochs, schedule, length, α and λ.
    ("cifar100", ["sup-21k"], 50, "step", 5, 0.01, 0.1),
    ("cifar100", OTHERS, 20, "step", 5, 0.1, 0.1),
    ("imagenet-r", ["sup-21k"], 150, "cosine", 20, 0.01, 0.5),
    ("imagenet-r", OTHERS, 50, "constant", 20, 0.01, 0.5),
    ("cub200", TWO, 50, "step", 20, 0.01, 0.01),
    ("five-datasets", TWO, 20, "constant", 40, 0.01, 0.1),
]


def released(**settings):
    return configure("paper", recipe="released", **settings)


@pytest.mark.parametrize(("data", "backbones", "listed"), [(*row[:2], row[2:]) for row in SCRIPTS])
def test_hide_prompts_settings_are_the_scripts(data, backbones, listed):
    for c in (released(data=data, backbone=backbone) for backbone in backbones):
        assert (c.epochs, c.schedule, c.prompt_length, c.alpha, c.cr_weight) == listed
        five = data == "five-datasets"
        assert (c.batch_size, c.accumulate, c.clip) == ((128, 4, 2) if five else (192, 8, 1))
        assert c.lr == pytest.approx(0.03 * c.batch_size / c.accumulate / 256)
        assert c.head_lr == pytest.approx(c.lr if data == "cub200" else c.lr / 10)
        assert (c.statistics, c.tii_head) == ("centroids", "mlp")
        if c.schedule == "step":
            shares = [rate(c, epoch, 1) for epoch in range(c.epochs)]
            assert shares == [0.1 ** (epoch // 30) for epoch in range(c.epochs)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("data", ["cifar100", "imagenet-r", "cub200", "five-datasets"])
def test_every_method_gets_the_scripts_input(method, data):
    config, cifar = released(method=method, data=data), data == "cifar100"
    assert (config.shuffle_classes, config.test_crop) == (False, 224 / 256)
    if method != "apg":  # It has scripts of its own.
        assert config.normalise == ("cifar100" if cifar else "none")
    if method != "apg" and config.method_class.trains:
        assert (config.crop_area, config.brightness) == ((0.08, 63 / 255) if cifar else (0.05, 0))
    assert not cifar or configure("paper", method=method).normalise != "none"


@pytest.mark.parametrize("method", ["l2p", "dualprompt", "sprompt++"])
def test_the_baselines_rate_on_imagenet_r(method):
    assert released(method=method, data="imagenet-r").lr == pytest.approx(0.00047, abs=5e-6)


@pytest.mark.parametrize("width", [300, 900])
def test_crops_are_distributed_as_torchvisions(width):
    torch.manual_seed(0)
    image = torch.empty(3, 300, width)
    boxes = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    top, left, high, wide = (torch.tensor(boxes) / torch.tensor([300, width] * 2)).T
    ours = area_crops(torch.full([2000], width / 300), 0.08, False, generator(0))
    pairs = [(wide, ours[:, 0, 0]), (high, ours[:, 1, 1]), (2 * left + wide - 1, ours[:, 0, 2])]
    for theirs, own in [*pairs, (2 * top + high - 1, ours[:, 1, 2])]:
        assert ks_2samp(theirs, own).statistic < 0.06
