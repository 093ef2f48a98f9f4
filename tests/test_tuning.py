"""The search, and `hidekit.tune` on the tiny data."""

import math
from pathlib import Path

import pytest
import torch

import hidekit
from hidekit.runs import store
from hidekit.runs.records import config_of
from hidekit.runs.tuning import best_try, search


def peak_at(**wanted):
    return lambda point: -sum(abs(math.log(point[name] / value)) for name, value in wanted.items())


def tried(tries, name):
    return [attempt.settings[name] for attempt in tries]


@pytest.mark.parametrize(
    ("given", "peak", "budget", "expected"),
    [
        ([0.001, 0.01, 0.1], 0.01, 9, []),
        ([0.01, 0.03], 0.3, 9, [0.09, 0.3, 1.0]),
        ([0.01, 0.03], 0.003, 9, [0.003, 0.0009]),
        ([0.01, 0.1], 1e9, 4, [1.0, 10.0]),
        ([0.01, 0.1, 1.0], 1e9, 2, []),
        ([4, 8], 20, 9, [20, 50]),
        ([2, 4], 0.01, 9, [1]),
        ([0.9, 1.0], 5, 9, []),
        ([10, 11], 50, 9, []),
    ],
)
def test_the_search_goes_outwards_from_an_edge(given, peak, budget, expected):
    values = tried(search({"x": given}, peak_at(x=peak), budget), "x")
    assert values == given + expected
    assert {type(value) for value in values} == {type(given[0])}


@pytest.mark.parametrize("given", [[0, 1], [3], [2, 2], [False, True], ["a", "b"], [None, 0.5]])
def test_only_several_numbers_above_zero_are_extended(given):
    assert tried(search({"x": given}, lambda point: given.index(point["x"]), 9), "x") == given


def test_one_setting_moves_at_a_time_with_the_others_at_their_best():
    tries = search({"lr": [0.01, 0.1], "rank": [2, 4]}, peak_at(lr=0.1, rank=1), 20)
    later = [tuple(attempt.settings.values()) for attempt in tries[4:]]
    assert later == [(1.0, 2), (0.1, 1)]
    assert best_try(tries).settings == {"lr": 0.1, "rank": 1}


def test_a_tie_goes_to_the_earlier_try():
    tries = search({"x": [0.1, 0.01]}, lambda point: 50.0, 9)
    assert tried(tries, "x") == [0.1, 0.01, 1.0]
    assert best_try(tries) is tries[0]


def test_a_failed_try_counts_and_never_wins():
    tries = search({"x": [1.0, 0.1]}, lambda point: math.nan if point["x"] >= 1 else point["x"], 9)
    assert tried(tries, "x") == [1.0, 0.1, 0.01]
    assert best_try(tries).settings == {"x": 0.1}
    assert best_try(search({"x": [1, 2]}, lambda point: math.nan, 9)) is None


class Peaked(hidekit.Method):
    """Right about more images the nearer `width` is to 0.1. It notes every image that it scores."""

    scored = set()

    class Settings:
        width: float = 1.0

    def learn(self, task):
        groups = task.by_class(self.features(task.images))
        self.append("means", torch.stack([rows.mean(0) for rows in groups]))

    def features(self, images):
        self.scored.update(image.name for image in images)
        return super().features(images)

    def score(self, features):
        logits = -torch.cdist(features, self.kept["means"])
        logits[:, : round(2 * abs(math.log10(self.config.width / 0.1)))] = -1e9
        return logits


def test_tune_finds_the_peak_without_a_test_image(tiny):
    tuned = hidekit.tune(**tiny, method=Peaked, width=[1.0, 10.0], seed=[0, 1])
    assert tuned.tries["width"].tolist() == [1, 1, 10, 10, 0.1, 0.1, 0.01, 0.01]
    assert tuned.tries["try"].tolist() == [1, 1, 2, 2, 3, 3, 4, 4]
    assert tuned.score == tuned.tries.query("width == 0.1")["faa"].mean()
    assert not tuned.at_edge
    assert {Path(name).parts[-3] for name in Peaked.scored} == {"train"}
    final = hidekit.run("demo", **tuned.best)
    assert (final.config.width, final.config.split) == (0.1, "test")


def test_tune_says_when_the_budget_ends_at_an_edge(tiny):
    events = []
    tuned = hidekit.tune(**tiny, method=Peaked, width=[1.0, 10.0], budget=2, callback=events.append)
    assert [event["faa"] for event in events if event["task"] == 3] == tuned.tries["faa"].tolist()
    assert tuned.at_edge and tuned.best["width"] == 1
    assert "budget ran out" in repr(tuned)


def test_a_value_out_of_range_is_a_failed_try(tiny):
    tuned = hidekit.tune(**tiny, method="ncm", shrinkage=[1.0, 0.5], metric="ffm")
    assert tuned.tries["shrinkage"].tolist() == [1, 0.5, 2]
    assert tuned.tries["error"].notna().tolist() == [False, False, True]
    assert tuned.score == tuned.tries["ffm"].min()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"split": "test"}, "validation images only"),
        ({"method": ["lda", "ncm"]}, "one value of method"),
        ({"train_per_class": [4, 8]}, "one value of train_per_class"),
        ({"budget": [1, 2]}, "budget is the most"),
        ({"metric": "fa"}, "Unknown metric"),
        ({"lrr": [0.1, 1]}, "Unknown setting"),
        ({"tasks": 99}, "Every try failed.*99 tasks"),
    ],
)
def test_tune_refuses(tiny, given, message):
    with pytest.raises(hidekit.HidekitError, match=message):
        hidekit.tune(**tiny | given)


def test_a_study_searches_each_rate_around_the_usual_one(tiny):
    study = hidekit.study.Study(**tiny)
    tuned = study.tune("l2p", budget=1)
    tries = [config_of(record) for _, record in store.records_in(study.out)]
    rates = [(0.003, 0.001), (0.01, 0.001), (0.01, 0.003), (0.03, 0.001)]
    assert sorted((config.lr, config.head_lr) for config in tries) == rates
    assert {config.split for config in tries} == {"validation"}
    assert tuned.score == max(record["faa"] for _, record in store.records_in(study.out))
    with pytest.raises(hidekit.HidekitError, match="no rate to tune"):
        study.tune("ncm")
