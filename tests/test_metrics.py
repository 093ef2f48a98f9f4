import pytest
from hypothesis import given
from hypothesis import strategies as st

from hidekit.runs import metrics

LATE_PEAK = [[70], [90, 80], [60, 75, 96]]


def test_forgetting_is_measured_from_a_late_peak():
    assert metrics.ffm(LATE_PEAK) == pytest.approx(((90 - 60) + (80 - 75)) / 2)


def test_averages_of_the_worked_matrix():
    assert metrics.average_accuracy(LATE_PEAK) == pytest.approx([70, 85, 77])
    assert metrics.faa(LATE_PEAK) == pytest.approx(77)
    assert metrics.caa(LATE_PEAK) == pytest.approx(232 / 3)
    assert metrics.new_task_accuracy(LATE_PEAK) == pytest.approx(82)


def test_forgetting_is_negative_if_a_task_improves_at_the_end_and_zero_for_one_task():
    assert metrics.ffm([[50], [60, 90]]) == -10
    assert metrics.ffm([[50]]) == 0


@given(st.lists(st.lists(st.floats(0, 100), min_size=4, max_size=4), min_size=4, max_size=4))
def test_entries_for_unseen_tasks_are_never_read(square):
    ragged = [row[: t + 1] for t, row in enumerate(square)]
    for metric in (metrics.faa, metrics.caa, metrics.ffm, metrics.new_task_accuracy):
        assert metric(square) == metric(ragged)
