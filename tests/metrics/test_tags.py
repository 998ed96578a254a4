import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from wsseg.metrics.tags import (
    count_tags,
    empty_tag_histogram,
    tag_average_precision,
    tag_confusions,
)


def histogram_of(probabilities, present):
    histogram = empty_tag_histogram(1)
    count_tags(histogram, np.array(probabilities, np.float32)[:, None], np.array(present, bool)[:, None])
    return histogram


def exact_average_precision(probabilities, present):
    probabilities, present = np.array(probabilities), np.array(present, bool)
    return 100 * np.mean([present[probabilities >= level].mean() for level in probabilities[present]])


def test_worked_case():
    histogram = histogram_of([1.0, 0.8, 0.5, 0.3, 0.0], [1, 0, 1, 1, 0])
    assert tag_average_precision(histogram)[0] == pytest.approx(100 * (1 + 2 / 3 + 3 / 4) / 3)


@pytest.mark.parametrize("present", [[1, 0, 0, 0], [0, 0, 0, 1]])
def test_ties_give_the_base_rate_in_any_order(present):
    assert tag_average_precision(histogram_of([0.7] * 4, present))[0] == 25


def test_probabilities_close_to_0_and_1_are_told_apart():
    assert tag_average_precision(histogram_of([0.99999, 0.9999], [1, 0]))[0] == 100
    assert tag_average_precision(histogram_of([2e-7, 1e-7], [1, 0]))[0] == 100


def test_a_class_that_no_photo_shows_has_no_score():
    assert np.isnan(tag_average_precision(histogram_of([0.9], [0]))[0])


@given(st.lists(st.tuples(st.integers(-100, 100), st.booleans()), max_size=30))
def test_agrees_with_the_definition(photos):
    steps, present = zip(*photos, (0, True), strict=True)
    probabilities = expit(np.array(steps) / 10)
    expected = exact_average_precision(probabilities, present)
    assert tag_average_precision(histogram_of(probabilities, present))[0] == pytest.approx(expected)


def test_binning_changes_a_large_split_by_under_a_twentieth_of_a_point():
    rng = np.random.default_rng(0)
    present = rng.random(5000) < 0.1
    probabilities = expit(rng.normal(5 * present - 4, 2))
    expected = exact_average_precision(probabilities, present)
    assert tag_average_precision(histogram_of(probabilities, present))[0] == pytest.approx(expected, abs=0.05)


def test_confusions_pair_missed_tags_with_wrong_ones():
    given, tags = np.array([[0, 1], [0, 0], [1, 1], [1, 0]], bool), np.array([[1, 0]] * 4, bool)
    assert tag_confusions(given, tags).tolist() == [[0, 1], [0, 0]]
