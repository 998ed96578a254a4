import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from wsseg.inference import regions as boxes
from wsseg.inference.regions import Box, Regions


def find_boxes(mask, confidence, classes):
    return Regions(mask, confidence).boxes(classes, mask.size)


def test_regions_worked_by_hand():
    mask = np.array([[1, 0, 0, 2], [0, 1, 0, 2], [0, 0, 0, 2], [1, 0, 0, 0]], np.uint8)
    confidence = np.where(mask == 2, 153, 255).astype(np.uint8)
    assert find_boxes(mask, confidence, ["a", "b"]) == [
        Box("a", 1.0, 0, 0, 2, 2),
        Box("b", 0.6, 3, 0, 4, 3),
        Box("a", 1.0, 0, 3, 1, 4),
    ]


@given(st.integers(1, 13), st.integers(1, 13), st.integers(0, 2**16), st.sampled_from([1, 20, 2**22]))
def test_boxes_are_those_of_scipys_regions(height, width, seed, strip_pixels):
    random = np.random.default_rng(seed)
    mask = random.choice(np.array([0, 0, 1, 1, 2], np.uint8), (height, width))
    confidence = random.integers(128, 256, mask.shape, np.uint8)
    expected = []
    for value, name in enumerate("ab", 1):
        regions, _ = ndimage.label(mask == value, np.ones((3, 3)))
        for number, (rows, columns) in enumerate(ndimage.find_objects(regions), 1):
            score = confidence[regions == number].mean() / 255
            expected.append((name, columns.start, rows.start, columns.stop, rows.stop, round(score, 6)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(boxes, "_STRIP_PIXELS", strip_pixels)
        found = find_boxes(mask, confidence, "ab")
    assert sorted((box.label, *box[2:], round(box.score, 6)) for box in found) == sorted(expected)
    assert len(Regions(np.where(mask, mask, 255).astype(np.uint8), background=True)) == len(expected)


def test_specks_get_no_box_and_the_list_is_capped():
    mask = np.zeros((100, 100), np.uint8)
    mask[::2, ::2] = 1
    assert find_boxes(mask, mask * 255, "a") == []
    assert len(find_boxes(mask[:40, :40], mask[:40, :40] * 255, "a")) == boxes.MAX_BOXES


def test_specks_and_holes_take_the_label_around_them():
    clean = np.zeros((12, 20), np.uint8)
    clean[2:10, 2:9], clean[2:10, 9:16] = 1, 2
    mask = clean.copy()
    mask[0, 0], mask[4, 4:6], mask[7, 4], mask[6, 12], mask[6, 13] = 1, 0, 2, 1, 0
    assert np.array_equal(boxes.absorb_specks(mask, 3), clean)
    assert boxes.absorb_specks(mask, 2)[4, 4] == 0
    assert not boxes.absorb_specks(mask, 241).any()


@given(st.integers(0, 2**16), st.integers(2, 30), st.integers(1, 15))
def test_specks_are_absorbed_as_by_scipy(seed, least, height):
    mask = np.random.default_rng(seed).choice(np.array([0, 0, 0, 1, 1, 2], np.uint8), (height, 15))
    small, expected = np.zeros(mask.shape, bool), mask.copy()
    for value in range(3):
        numbers, _ = ndimage.label(mask == value, np.ones((3, 3)) if value else None)
        small |= (numbers > 0) & (np.bincount(numbers.ravel())[numbers] < least)
    specks, count = ndimage.label(small)
    for inside in (specks == number for number in range(1, count + 1)):
        rim = ndimage.binary_dilation(inside) & ~inside
        expected[inside] = np.bincount(mask[rim if rim.any() else inside]).argmax()
    assert np.array_equal(boxes.absorb_specks(mask, least), expected)


@given(st.integers(0, 2**16))
def test_the_crops_make_up_the_mask(seed):
    mask = np.random.default_rng(seed).choice(np.array([0, 1, 1, 2], np.uint8), (7, 9))
    regions, painted = Regions(mask), np.zeros_like(mask)
    for value, (x0, y0, x1, y1), inside in zip(regions.values, regions.corners, regions.crops(), strict=True):
        painted[y0:y1, x0:x1] += inside * np.uint8(value)
    assert np.array_equal(painted, mask) and not list(Regions(mask * 0).crops())
