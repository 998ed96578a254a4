import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsseg.metrics.intervals import compare_pixels, estimate_from_pixels, estimate_iou


def population(rng, count=2000, quality=6):
    """`class_pixels` of one class: sizes vary tenfold, and one object in ten is missed whole."""
    true = rng.lognormal(7, 0.7, count)
    overlap = true * rng.beta(quality, 2, count) * (rng.random(count) > 0.1)
    predicted = overlap + true * rng.exponential(0.2, count)
    return np.stack([overlap, true, predicted], axis=1).astype(np.int64)[:, None]


def test_worked_case():
    confusions = np.zeros((3, 4, 4), np.int64)
    confusions[0, :2, :2], confusions[1, :2, :2] = [[50, 10], [10, 30]], [[40, 40], [0, 20]]
    confusions[2, 0, 2] = 5
    found, only_predicted, absent = estimate_iou(confusions)
    assert found.low < found.iou == pytest.approx(100 * 50 / 110) and found.iou < found.high
    assert (found.area_error, found.median_area_error) == pytest.approx((100 * 40 / 60, 100))
    assert str(found) == f"IoU 45, between {found.low:.0f} and {found.high:.0f}, on 2 images"
    assert (only_predicted.interval, absent.interval) == ([0, 100], None)
    assert str(only_predicted) == str(absent) == "not measured: label 5 more"


@pytest.mark.parametrize(("images", "widest"), [(1, 65), (2, 55), (3, 50), (10, 32), (100, 12)])
def test_the_interval_holds_the_whole_sets_iou_and_narrows(images, widest):
    rng = np.random.default_rng(0)
    pixels = population(rng)
    [whole] = estimate_from_pixels(pixels)
    samples = estimate_from_pixels(pixels[rng.integers(len(pixels), size=(images, 300)), 0])
    assert 0.85 <= np.mean([one.low <= whole.iou <= one.high for one in samples]) <= 0.99
    assert np.mean([one.high - one.low for one in samples]) < widest


def test_one_perfect_image_is_no_proof():
    [estimate] = estimate_from_pixels(np.array([[[900, 900, 900]]]))
    assert estimate.iou == estimate.high == 100 and estimate.low < 60


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 7, 10**9])] * 3), min_size=1, max_size=6))
def test_any_counts_give_an_ordered_interval(images):
    pixels = np.array([[(both, both + missed, both + extra)] for both, missed, extra in images])
    [estimate] = estimate_from_pixels(pixels)
    if estimate.images:
        assert 0 <= estimate.low <= estimate.iou <= estimate.high <= 100 and estimate.low < estimate.high
        assert compare_pixels(pixels, pixels)[1] == (0, [0, 0])
    else:
        assert compare_pixels(pixels, pixels)[1] == (None, None)


def test_pairing_shows_a_small_gain_that_the_separate_intervals_hide():
    worse = population(np.random.default_rng(1), 60)
    better = worse.copy()
    better[..., 2] -= (worse[..., 2] - worse[..., 0]) // 2  # half of the spill is gone
    [ours], [theirs] = estimate_from_pixels(better), estimate_from_pixels(worse)
    [by_class], mean = compare_pixels(better, worse)
    assert by_class.difference == pytest.approx(ours.iou - theirs.iou) == mean.difference
    assert ours.low < theirs.high and by_class.interval[0] > 0
    assert compare_pixels(worse, better)[1].interval == pytest.approx([-end for end in mean.interval[::-1]])


def test_the_paired_interval_holds_the_whole_sets_difference():
    rng = np.random.default_rng(2)
    first = population(rng)
    second = first.copy()
    second[..., 0] = second[..., 0] * rng.beta(4, 1, (len(first), 1))
    whole = compare_pixels(first, second)[1].difference
    chosen = rng.integers(len(first), size=(10, 300))
    samples, _ = compare_pixels(first[chosen, 0], second[chosen, 0])
    assert np.mean([low <= whole <= high for _, (low, high) in samples]) >= 0.85
